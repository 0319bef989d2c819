pipeline:
  - range: 3
  - map: user_steps:boxed
