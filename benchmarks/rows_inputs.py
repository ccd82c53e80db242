"""The rows of `bench` for colour images, video files and the readers of annotation formats."""

import itertools
import shutil
from functools import partial
from pathlib import Path

import av
import cv2

from benchmarks.harness import Cell, Row, format_duration, measure_duration_s, measure_interleaved
from benchmarks.rows_commands import IMAGE_COUNTS, compare_command
from benchmarks.rows_daemon import AREA_SIZES, compare_daemon
from benchmarks.synthetic_images import TYPICAL_SIZE, make_images, write_image_sequence
from flawline.datasets.labelled import load_dataset
from flawline.inspection.loading import load_recipe
from tests.support import datasets
from tests.support.videos import write_video

VIDEO_SIZES = ("64×64", "1280×720", "4096×2304")
MAX_CLIP_LENGTH = 50
MAX_CLIP_PIXELS = 100_000_000
ANNOTATED_IMAGE_COUNTS = (30, 300, 3000)


def write_colour_images(directory, size, file_count=None):
    """Write tinted images, and return their directory and their BGR pixels."""
    images = [cv2.merge([image // 2, image, image]) for image in make_images(size)]
    return write_image_sequence(directory / "images", images, file_count), images


def write_colour_recipe(directory):
    """Save `starter` as a colour recipe, which keeps colour crops and clusters by hue too. Return its directory."""
    load_recipe("starter").replace_settings(input="colour").save(directory / "recipe")
    return directory / "recipe"


def measure_colour_run(directory, size):
    image_directory, images = write_colour_images(directory, size)
    grey_images = (cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in itertools.cycle(images))
    return compare_daemon(
        directory, f"files:{image_directory}", grey_images, recipe=str(write_colour_recipe(directory))
    )


def measure_colour_inspect(directory, image_count):
    image_directory, _ = write_colour_images(directory, TYPICAL_SIZE, image_count)
    arguments = ["inspect", write_colour_recipe(directory), image_directory]
    return compare_command(directory, arguments, ["inspect_images", image_directory])


def write_h264_video(directory, size, frame_count=None):
    """Encode a short clip, and return a file that repeats it up to `frame_count` frames, because encoding is slow."""
    images = make_images(size)
    clip_length = min(frame_count or MAX_CLIP_LENGTH, MAX_CLIP_LENGTH, MAX_CLIP_PIXELS // images[0].size)
    frames = list(itertools.islice(itertools.cycle(images), clip_length))
    clip_path = write_video(directory / "clip.mp4", frames, "libx264", "yuv420p", {"crf": "18", "preset": "veryfast"})
    list_path = directory / "clips.txt"
    list_path.write_text(f"file {clip_path.name}\n" * ((frame_count or clip_length) // clip_length))
    with av.open(list_path, format="concat") as clips, av.open(directory / "line.mp4", "w") as output:
        stream = output.add_stream_from_template(clips.streams.video[0])
        for packet in clips.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return directory / "line.mp4"


def iter_looped_video_frames(path):
    while True:
        with av.open(str(path)) as container:
            yield from (frame.to_ndarray(format="gray") for frame in container.decode(video=0))


def measure_video_run(directory, size):
    path = write_h264_video(directory, size)
    return compare_daemon(directory, f"video:{path}", iter_looped_video_frames(path))


def measure_video_inspect(directory, frame_count):
    path = write_h264_video(directory, VIDEO_SIZES[1], frame_count)
    return compare_command(directory, ["inspect", "starter", path])


def build_mask_files(stems):
    images = {f"images/hole/{stem}.png": datasets.IMAGE for stem in stems}
    return images | {f"masks/hole/{stem}.png": datasets.HOLE_MASK for stem in stems}


def build_labelme_files(stems):
    annotations = {f"images/{stem}.json": datasets.make_labelme(datasets.make_shape()) for stem in stems}
    return build_image_files(stems) | annotations


def build_coco_files(stems):
    annotations = ({"image_id": index, "segmentation": [datasets.HOLE_POLYGON]} for index in range(len(stems)))
    document = datasets.make_coco(*annotations, names=[f"{stem}.png" for stem in stems])
    return build_image_files(stems) | {"result.json": document}


def build_yolo_files(stems):
    annotations = {f"labels/{stem}.txt": datasets.YOLO_POLYGON for stem in stems}
    return build_image_files(stems) | annotations | {"classes.txt": "hole\n"}


def build_voc_files(stems):
    return build_image_files(stems) | {f"images/{stem}.xml": datasets.make_voc((31, 11, 50, 20)) for stem in stems}


def build_cvat_files(stems):
    elements = "".join(
        f'<image name="{stem}.png" width="128" height="96">{datasets.CVAT_BOX}</image>' for stem in stems
    )
    return build_image_files(stems) | {
        "annotations.xml": f"<annotations><version>1.1</version>{elements}</annotations>"
    }


def build_image_files(stems):
    return {f"images/{stem}.png": datasets.IMAGE for stem in stems}


def measure_reader(build_files, directory, image_count, is_zipped=False):
    """Return the cell for loading a dataset and decoding every image and mask, against decoding only the images."""
    contents_by_path = build_files([f"{index:05}" for index in range(image_count)])
    root = datasets.write_files(directory / "dataset", contents_by_path)
    dataset_path = Path(shutil.make_archive(str(root), "zip", root)) if is_zipped else root

    def read_dataset():
        dataset = load_dataset(dataset_path)
        masks = [dataset.read_masks(file, dataset.read_image(file)) for file in dataset.files]
        assert sum(map(bool, masks)) == image_count

    def read_images():
        return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in root.rglob("*.png")]

    duration_s, speedup = measure_interleaved(
        partial(measure_duration_s, read_dataset), partial(measure_duration_s, read_images)
    )
    return Cell(format_duration(duration_s), speedup)


def build_rows():
    measures_by_format = {
        "masks": partial(measure_reader, build_mask_files),
        "LabelMe": partial(measure_reader, build_labelme_files),
        "COCO": partial(measure_reader, build_coco_files),
        "COCO in a zip": partial(measure_reader, build_coco_files, is_zipped=True),
        "YOLO": partial(measure_reader, build_yolo_files),
        "Pascal VOC": partial(measure_reader, build_voc_files),
        "CVAT XML": partial(measure_reader, build_cvat_files),
    }
    return [
        Row("`run`, colour recipe", "Script, in grey", AREA_SIZES, measure_colour_run),
        Row("`inspect`, colour images", "Script, in grey", IMAGE_COUNTS, measure_colour_inspect),
        Row("`video:`, H.264", "Script", VIDEO_SIZES, measure_video_run),
        Row("`inspect`, video frames", "", (10, 100, 1000), measure_video_inspect),
        *(
            Row(f"`load_dataset`, {name}, images", "`imread` alone", ANNOTATED_IMAGE_COUNTS, measure)
            for name, measure in measures_by_format.items()
        ),
    ]
