"""tf.data with AUTOTUNE. `vision` and `rows` run in its C++ kernels; the rest call Python."""

import tensorflow as tf

import workloads as w

AUTO, Dataset = tf.data.AUTOTUNE, tf.data.Dataset


def python_map(dataset, fn, dtype):
    return dataset.map(lambda x: tf.numpy_function(fn, [x], dtype, stateful=False), AUTO)


def photos():
    paths = Dataset.from_tensor_slices(w.photo_paths()).shuffle(20_000)
    return python_map(paths, lambda p: w.photo(p.decode()), tf.uint8).batch(64).prefetch(AUTO)


def vision(antialias=False):
    def augment(path):
        jpeg = tf.io.read_file(path)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(jpeg),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.image.decode_and_crop_jpeg(jpeg, tf.concat([begin[:2], size[:2]], 0), channels=3)
        image = tf.cast(tf.image.resize(image, (w.SIDE, w.SIDE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(image)

    paths = Dataset.from_tensor_slices(w.photo_paths()).shuffle(20_000)
    return paths.map(augment, AUTO).batch(64).prefetch(AUTO)


def antialiased():
    return vision(antialias=True)


def frames():
    return python_map(Dataset.range(10**6), w.frame, tf.float32).batch(64).prefetch(AUTO)


def rows():
    return Dataset.from_tensor_slices(w.table()).shuffle(1_000_000).batch(256).prefetch(AUTO)


def tiny():
    return python_map(Dataset.range(10**8), w.tiny, tf.int64).batch(256).prefetch(AUTO)


def text():
    lines = tf.data.TextLineDataset(w.corpus()).filter(lambda s: tf.strings.length(s) > 100)
    tokens = lines.map(lambda s: tf.strings.to_hash_bucket_fast(tf.strings.split(s), 50_000), AUTO)
    return tokens.padded_batch(64).prefetch(AUTO)


def fetch():
    return python_map(Dataset.range(10**7), w.fetch, tf.int64).batch(64).prefetch(AUTO)
