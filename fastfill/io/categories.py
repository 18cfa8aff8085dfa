"""The 133 COCO panoptic categories. A *class* is a position in this list plus one; class 0 is "unknown"."""

import difflib

from fastfill.errors import InputError

_CATEGORIES = {
    1: "person", 2: "bicycle", 3: "car", 4: "motorcycle", 5: "airplane", 6: "bus", 7: "train", 8: "truck", 9: "boat",
    10: "traffic light", 11: "fire hydrant", 13: "stop sign", 14: "parking meter", 15: "bench", 16: "bird", 17: "cat",
    18: "dog", 19: "horse", 20: "sheep", 21: "cow", 22: "elephant", 23: "bear", 24: "zebra", 25: "giraffe",
    27: "backpack", 28: "umbrella", 31: "handbag", 32: "tie", 33: "suitcase", 34: "frisbee", 35: "skis",
    36: "snowboard", 37: "sports ball", 38: "kite", 39: "baseball bat", 40: "baseball glove", 41: "skateboard",
    42: "surfboard", 43: "tennis racket", 44: "bottle", 46: "wine glass", 47: "cup", 48: "fork", 49: "knife",
    50: "spoon", 51: "bowl", 52: "banana", 53: "apple", 54: "sandwich", 55: "orange", 56: "broccoli", 57: "carrot",
    58: "hot dog", 59: "pizza", 60: "donut", 61: "cake", 62: "chair", 63: "couch", 64: "potted plant", 65: "bed",
    67: "dining table", 70: "toilet", 72: "tv", 73: "laptop", 74: "mouse", 75: "remote", 76: "keyboard",
    77: "cell phone", 78: "microwave", 79: "oven", 80: "toaster", 81: "sink", 82: "refrigerator", 84: "book",
    85: "clock", 86: "vase", 87: "scissors", 88: "teddy bear", 89: "hair drier", 90: "toothbrush", 92: "banner",
    93: "blanket", 95: "bridge", 100: "cardboard", 107: "counter", 109: "curtain", 112: "door-stuff",
    118: "floor-wood", 119: "flower", 122: "fruit", 125: "gravel", 128: "house", 130: "light", 133: "mirror-stuff",
    138: "net", 141: "pillow", 144: "platform", 145: "playingfield", 147: "railroad", 148: "river", 149: "road",
    151: "roof", 154: "sand", 155: "sea", 156: "shelf", 159: "snow", 161: "stairs", 166: "tent", 168: "towel",
    171: "wall-brick", 175: "wall-stone", 176: "wall-tile", 177: "wall-wood", 178: "water-other", 180: "window-blind",
    181: "window-other", 184: "tree-merged", 185: "fence-merged", 186: "ceiling-merged", 187: "sky-other-merged",
    188: "cabinet-merged", 189: "table-merged", 190: "floor-other-merged", 191: "pavement-merged",
    192: "mountain-merged", 193: "grass-merged", 194: "dirt-merged", 195: "paper-merged", 196: "food-other-merged",
    197: "building-other-merged", 198: "rock-merged", 199: "wall-other-merged", 200: "rug-merged",
}  # fmt: skip

IDS = tuple(_CATEGORIES)
NAMES = tuple(_CATEGORIES.values())
THINGS = 80  # classes 1 to 80 are countable objects; the rest are stuff
CLASS_OF_ID = {0: 0} | {category: index for index, category in enumerate(IDS, 1)}


def _plain(name: str) -> str:
    words = name.lower().replace("_", " ").replace("-", " ").split()
    return " ".join(word for word in words if word not in ("merged", "other", "stuff"))


_CLASS_OF_NAME = {_plain(name): index for index, name in enumerate(NAMES, 1)}
_UNKNOWN = ("unknown", "void", "unlabeled", "unlabelled", "background", "ignore")


def class_named(name: str) -> int:
    """Look up a class by name, in any case and with or without COCO's suffixes. An unknown name gives 0."""
    return _CLASS_OF_NAME.get(_plain(name), 0)


def class_of(category: str | int) -> int:
    """Look up a class by name or COCO category id, as a user gave it. "unknown" and 0 are class 0."""
    text = str(category).strip().removesuffix(".0")
    if text.isdecimal():
        if int(text) not in CLASS_OF_ID:
            raise InputError(f"{text} is not a COCO panoptic category id; give the class by name")
        return CLASS_OF_ID[int(text)]
    if (index := class_named(text)) or _plain(text) in _UNKNOWN:
        return index
    words = set(_plain(text).split())
    near = [name for name in _CLASS_OF_NAME if words & set(name.split())]
    near += difflib.get_close_matches(_plain(text), _CLASS_OF_NAME, 3, 0.3)
    hint = f"the nearest are: {', '.join(list(dict.fromkeys(near))[:3])}" if near else "classes are COCO's, like person"
    raise InputError(f"no class is named {text!r}; {hint}")


def name_of(index: int) -> str:
    """Return a class's name without COCO's suffixes."""
    return _plain(NAMES[index - 1]) if index else _UNKNOWN[0]


def is_thing(index: int) -> bool:
    return 0 < index <= THINGS
