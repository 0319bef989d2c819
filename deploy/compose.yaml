# A daemon and two trainers. IMAGES has a sub-folder of images for each class:
#   IMAGES=/path/to/images docker compose -f deploy/compose.yaml up --build
# No service needs shm_size or ipc: batches travel as descriptors over the socket.
name: feedline

x-alike: &alike
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  volumes:
    - socket:/run/feedline
    - ${IMAGES:?set IMAGES to the absolute path of a folder of images}:/data:ro

x-trainer: &trainer
  <<: *alike
  command: [python, train.py]
  depends_on:
    daemon:
      condition: service_healthy

services:
  daemon:
    <<: *alike
    command: [feedline, serve, photos.yaml, --set, root=/data]
    healthcheck:
      test: [CMD, feedline, status]
      interval: 10s
      timeout: 10s
      start_period: 60s
  trainer-1: *trainer
  trainer-2: *trainer

volumes:
  socket:
