"""Made-up recordings, videos and scans, as files of the formats that users have."""

from pathlib import Path

import numpy as np

from tests.helpers import picture


def _paths(root, count, ending):
    """Two classes, with a folder each."""
    for number in range(count):
        path = Path(root, ("first", "second")[number % 2], f"{number}{ending}")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield np.random.default_rng(number), str(path)


def write_audio(root, count, seconds):
    import soundfile

    time = np.arange(int(16_000 * seconds)) / 16_000
    for rng, path in _paths(root, count, ".flac"):
        soundfile.write(path, 0.3 * np.sin(rng.uniform(500, 5000) * time) + rng.normal(0, 0.05, len(time)), 16_000)


def write_videos(root, count, frames, height, width):
    """The camera moves over a picture."""
    import av

    for rng, path in _paths(root, count, ".mp4"):
        scene = np.array(picture(height, width + 2 * frames, int(rng.integers(1 << 30))))
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", 25, width=width, height=height, options={"preset": "veryfast"})
            for number in range(frames):
                view = np.ascontiguousarray(scene[:, 2 * number :][:, :width])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(view)))
            container.mux(stream.encode())


def write_scans(root, count, side):
    """A noisy ball in air, as 16-bit integers."""
    import nibabel

    axes = np.ogrid[:side, :side, :side]
    ball = sum((axis - side / 2) ** 2 for axis in axes) < (0.45 * side) ** 2
    for rng, path in _paths(root, count, ".nii.gz"):
        nibabel.save(nibabel.Nifti1Image((ball * rng.normal(500, 60, ball.shape)).astype(np.int16), np.eye(4)), path)
