"""`generate_static`, which writes a fixed camera's dataset. It imports what is heavy only once its input has passed."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastfill.errors import InputError
from fastfill.io.pixel_limit import own_pixel_limit
from fastfill.paste.config import MAX_WORKERS, StaticConfig, checked, whole_number
from fastfill.paths import PathLike
from fastfill.progress import Callback, Reporter
from fastfill.ranks import join
from fastfill.settings import with_settings


@dataclass(frozen=True)
class StaticResult:
    """What a call of `generate_static` did. It is the same on every rank."""

    folder: Path
    written: int
    """The frames that this call wrote. The others were there already."""
    skipped: int
    """The objects that those frames lack, because none that was drawn kept within `occlusion`."""
    scene: Path | None
    """The COCO dataset of the real frames, if `scene_only` or `fine_tune` asked for it."""


@own_pixel_limit()
def generate_static(
    footage: PathLike,
    out: PathLike,
    config: StaticConfig | None = None,
    *,
    masks: PathLike | None = None,
    background: PathLike | None = None,
    model: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    scene_only: bool = False,
    overwrite: bool = False,
    progress: Callback | None = None,
    distributed: bool = True,
    **settings: Any,
) -> StaticResult:
    """Write labelled frames to `out`, in CDnet's format, from a fixed camera's video or folder of frames.

    `settings` replace fields of `config`. The same call again resumes, and a higher `count` adds frames. `masks` is a
    folder of the frames' objects, `background` is an image of the empty scene, and `model` fills the seams.
    `scene_only` writes only the real frames, as a dataset to train on. `overwrite` replaces files that were changed.

    Under torchrun or srun the ranks divide the frames, unless `distributed` is false, and only rank 0 calls `progress`.
    Each has `workers` processes.
    """
    config, out = with_settings(config or StaticConfig(), settings), Path(out)
    checked("workers", workers or 0, whole_number(0, MAX_WORKERS))
    inpaints = config.blend == "inpaint"
    if not inpaints and (config.fine_tune or model):
        raise InputError(f"`model` and `fine_tune` are for the blend inpaint, and `blend` is {config.blend}")
    inputs = {"footage": footage, "masks": masks, "background": background}
    if any(path and Path(path).resolve().is_relative_to(out.resolve()) for path in inputs.values()):
        raise InputError(f"{out} holds an input; choose another folder for the results")

    from fastfill.paste.static.footage import Footage, pair_masks

    source = Footage(Path(footage))
    pairs = None if masks is None else pair_masks(source, Path(masks))

    from fastfill.paste.fine_tuning import fine_tune
    from fastfill.paste.rendering import Renderer
    from fastfill.paste.static.camera import observe
    from fastfill.paste.static.frames import compose_frame
    from fastfill.paste.static.output import StaticOutput

    with join(f"paste-static {out.absolute()}", distributed) as ranks:
        reporter, output = Reporter(progress if ranks.leads else None), StaticOutput(out, config, overwrite)
        renderer = Renderer(model, ranks.device(device), inpaints=inpaints, width=config.gap, seed=config.seed)
        if inpaints and not scene_only:
            renderer.filler()  # so that a wrong model or device is refused before the footage is read
        span = range(source.count)[config.start : config.stop]
        camera = observe(source, span, config.frames, pairs, Path(background) if background else None)
        reporter.say(f"found {len(camera.patches):,} objects in {len(camera.objects):,} frames")
        if camera.unsteady:
            reporter.say(f"left out {camera.unsteady:,} frames in which over half of the image is foreground")
        fingerprints = {"footage": camera.fingerprint, "model": renderer.model_fingerprint() if inpaints else None}
        output.claim(asdict(config) | inputs | {"model": model}, fingerprints, ranks)

        scene = output.scene if scene_only or config.fine_tune else None
        if scene and ranks.leads:
            output.write_scene(source, camera)
        missing = ranks.gather(output.missing() if ranks.leads else [])[0]  # the others also wait here for the scene
        if scene_only:
            reporter.say(f"wrote {scene}; `fastfill train` takes it as a dataset")
            return StaticResult(out, 0, 0, scene)
        if scene:
            renderer.model = fine_tune(scene, out, config, model=model, device=device, ranks=ranks, progress=progress)

        if len(missing) < config.count:
            reporter.say(f"{config.count - len(missing):,} of {config.count:,} frames are there already")
        skipped = 0
        if todo := ranks.split(missing):
            if workers is None and renderer.on_gpu:
                workers = 0  # each would hold whole batches of frames, and pasting without resampling is quick
            frames = renderer.scenes(partial(compose_frame, camera, config), todo, workers)
            skipped = sum(frame.skipped for frame in reporter.track("pasting", output.write(frames), len(todo)))
        skipped = sum(ranks.gather(skipped))
        if ranks.leads:
            output.finish(camera.background)
        ranks.gather(None)  # no rank returns before the dataset is complete
    if skipped:
        reporter.say(f"skipped {skipped:,} objects, for want of one that keeps within `occlusion`")
    reporter.say(f"{out} holds {config.count:,} frames; see preview.jpg and background.png")
    return StaticResult(out, len(missing), skipped, scene)
