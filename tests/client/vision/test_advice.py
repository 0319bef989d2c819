"""What `feedline run` says of a cache of decoded images."""

import io

import numpy as np
from PIL import Image

import feedline as fl
from feedline.vision.advice import decoding_advice


def advice_for(dataset):
    with iter(dataset) as iterator:
        list(iterator)
        return decoding_advice(dataset, iterator.stats()["operators"])


def test_a_cache_is_advised_with_its_size_only_where_images_are_decoded_again(daemon):
    noise, file = np.random.default_rng(0).integers(0, 255, (512, 512, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", quality=95)
    encoded, flip = fl.Dataset.from_sequence([file.getvalue()] * 8), fl.vision.horizontal_flip()
    advice = advice_for(encoded.random_map(flip))
    assert "hold about 6" in advice and "max_side=384" in advice
    assert advice_for(encoded.map(fl.vision.decode()).cache().random_map(flip)) == ""
