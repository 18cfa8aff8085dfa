"""The COCO panoptic JSON of a model-labelled dataset."""

from collections.abc import Iterable
from typing import Any

from fastfill.inpaint.editor.instances import Instance
from fastfill.io.categories import CLASS_OF_ID, IDS, NAMES, is_thing
from fastfill.io.panoptic import Panoptic

Record = dict[str, Any]
SOURCE = "model-labelled"


def segments_info(layout: Panoptic, instances: list[Instance]) -> list[Record]:
    """Return an annotation's list of segments."""
    return [
        {
            "id": each.segment,
            "category_id": layout.categories[each.segment],
            "iscrowd": 0,
            "bbox": [each.box.x0, each.box.y0, *each.box.shape[::-1]],
            "area": each.area,
            "score": round(layout.scores[each.segment], 3),
        }
        for each in instances
    ]


def coco_document(records: Iterable[Record], settings: Record) -> Record:
    """Return the document that lists the kept photos among `records`."""
    kept = list(enumerate((record for record in records if record["kept"]), 1))
    description = f"Model-labelled by fastfill annotate, with the segmenter {settings['segmenter']}"
    return {
        "info": {"description": description, "label_source": SOURCE, "fastfill_annotate": settings},
        "licenses": [],
        "categories": [
            {"id": key, "name": name, "isthing": int(is_thing(CLASS_OF_ID[key]))}
            for key, name in zip(IDS, NAMES, strict=True)
        ],
        "images": [
            {
                "id": key,
                "file_name": record["name"],
                "height": record["shape"][0],
                "width": record["shape"][1],
                "label_source": SOURCE,
            }
            for key, record in kept
        ],
        "annotations": [
            {"image_id": key, "file_name": f"{record['stem']}.png", "segments_info": record["segments"]}
            for key, record in kept
        ],
    }
