# Shuffled, augmented batches of an image folder:
#   feedline serve examples/photos.yaml --set root=path/to/images
name: photos
params: {root: train, size: 224, batch_size: 64}
options: {seed: 0}
pipeline:
  - read_image_folder: ${root}
  - shuffle
  - random_map:
      fn: feedline.vision:random_resized_crop
      with: {size: "${size}", flip: true}
      component: 0
  - batch: ${batch_size}
  - prefetch: auto
