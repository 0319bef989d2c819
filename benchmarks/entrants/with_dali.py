"""NVIDIA DALI's CPU operators, with a thread on each core."""

from nvidia.dali import fn, pipeline_def, types

import workloads as w


def antialiased():
    @pipeline_def(batch_size=64, num_threads=w.CORES, device_id=None)
    def crops():
        jpegs, _ = fn.readers.file(files=w.photo_paths(), random_shuffle=True)
        images = fn.decoders.image_random_crop(jpegs, random_area=(0.08, 1.0), output_type=types.RGB)
        resized = fn.resize(images, size=(w.SIDE, w.SIDE), antialias=True)
        return fn.flip(resized, horizontal=fn.random.coin_flip())

    pipeline = crops()
    while True:
        yield pipeline.run()[0].as_array()
