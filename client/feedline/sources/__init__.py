"""The sources behind `Dataset`'s constructors. File formats are in `feedline.readers`."""
