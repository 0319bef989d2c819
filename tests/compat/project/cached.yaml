pipeline:
  - range: 6
  - map: user_steps:shifted
  - map: {fn: user_steps:Scaler, with: {factor: 2}}
  - map: {fn: feedline.ops:cast, with: {dtype: float32}}
  - cache: caches/yaml
