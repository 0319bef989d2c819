# Images that are decoded and cropped once, however many trainers read them. See sweep.py.
params: {root: train, size: 64, trainers: 4, batch_size: 32}
options: {seed: 0}
pipeline:
  - read_image_folder: ${root}
  - shuffle
  - random_map:
      fn: feedline.vision:random_resized_crop
      with: {size: "${size}", flip: true}
      component: 0
  - share: {name: sweep, consumers: "${trainers}"}
  - batch: ${batch_size} # after share, so each trainer may have its own
