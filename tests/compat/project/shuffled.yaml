options: {seed: 5}
pipeline:
  - range: 12
  - shuffle
  - map: user_steps:shifted
  - batch: 2
