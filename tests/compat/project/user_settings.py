SCALE = 3
NAMES = {"even": 0, "odd": 1}
