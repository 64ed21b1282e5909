"""Which files of a folder are samples, and their labels and groups by subfolder or manifest."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from cdl_lightning.jobs.sequences.manifests import Manifest
from cdl_lightning.jobs.sequences.sample_files import SampleFiles, kind_of_file
from cdl_lightning.reading import Layout, folders
from cdl_lightning.reading.files import PARQUET_SUFFIXES
from cdl_lightning.reading.folders import FOLDER_LEVELS, Listing
from cdl_lightning.reading.image_folder import IMAGE_SUFFIXES
from cdl_lightning.reading.sounds import SOUND_SUFFIXES

# A sound may have a few files of one other type beside it, such as pictures of it.
_MAX_FILES_PER_SOUND = 4


def find_sample_files(path: Path, layout: Layout) -> SampleFiles | None:
    """The samples of a folder or a manifest, or a single sound; None for any other path."""
    if path.is_dir():
        return _samples_of_folder(path, layout)
    if not path.is_file():
        return None
    if kind_of_file(path) == "sounds":
        return SampleFiles.of_one(path) if layout.sequences else None
    manifest = Manifest.open(path, layout)
    if manifest is None or not (layout.sequences or manifest.only_lists_files(layout)):
        return None
    return manifest.samples(layout)


def _samples_of_folder(root: Path, layout: Layout) -> SampleFiles | None:
    listing = folders.list_folder(root)
    files = _choose_files(listing, layout)
    if not files:
        return None

    label_level = folders.label_level(layout)
    if layout.schema and layout.label is None and layout.schema.label_column in FOLDER_LEVELS:
        # New files may lie directly in their classes' folders, with no folders for groups.
        is_deep = all(folders.folder_name(file, "subfolder") for file in files)
        label_level = layout.schema.label_column if is_deep else "folder"
    labels = [folders.folder_name(file, label_level) for file in files]
    samples = SampleFiles(
        root,
        files,
        labels=labels if any(labels) else None,
        label_column=label_level if layout.label in (None, label_level) else None,
    )

    manifest = _manifest_of_folder(root, listing, files, layout)
    if manifest is not None:
        samples = manifest.describe(samples, layout)
        listing = listing._replace(files=[f for f in listing.files if root / f != manifest.path])
    may_be_column = kind_of_file(files[0]) == "tables" and layout.group not in FOLDER_LEVELS
    if layout.group is not None and samples.groups is None and not may_be_column:
        samples = replace(samples, groups=folders.groups_of_files(root, files, layout.group))
    reason = f"they are not among the {kind_of_file(files[0])} that are the samples"
    return replace(samples, notes=listing.notes_on_rest(files, reason))


def _choose_files(listing: Listing, layout: Layout) -> list[Path]:
    """The files that are samples. There are none in a folder of images, or of one table's parts."""
    sounds = listing.with_suffix(SOUND_SUFFIXES)
    suffix_counts = Counter(file.suffix.lower() for file in listing.files)
    if sounds and _MAX_FILES_PER_SOUND * len(sounds) >= max(suffix_counts.values()):
        return sounds

    tables = [file for file in listing.files if kind_of_file(file) == "tables"]
    arrays = listing.with_suffix([".npy"])
    files = max(tables, arrays, key=len)
    if len(files) <= len(listing.with_suffix(IMAGE_SUFFIXES)) or _is_one_data_set(listing, layout):
        return []
    in_folders = [file for file in files if len(file.parts) > 1]
    if len(in_folders) > len(files) / 2:  # A table beside the samples' folders describes them.
        return in_folders
    return files if layout.sequences or layout.time else []


def _is_one_data_set(listing: Listing, layout: Layout) -> bool:
    """Whether the files are the .npy shards of one array, or the Parquet parts of one table."""
    schema = layout.schema
    if schema is not None and schema.has_file_ids and not layout.id:
        return False
    arrays = listing.with_suffix([".npy"])
    if any(len(file.parts) == 1 for file in arrays):
        return True
    if len(listing.with_suffix(PARQUET_SUFFIXES)) < len(listing.files) / 2:
        return False
    has_ids = layout.id or (schema is not None and schema.id_column)
    return bool(has_ids) or not (layout.sequences or layout.time)


def _manifest_of_folder(
    root: Path, listing: Listing, files: list[Path], layout: Layout
) -> Manifest | None:
    """The manifest that ``layout.group`` names, or one in the folder that has a named column."""
    if layout.group is not None:
        for path in (root / layout.group, Path(layout.group)):
            if path.is_file():
                return Manifest.open(path, layout)

    label = layout.label
    if label is None and layout.with_labels and layout.schema:
        label = layout.schema.label_column
    named = [label, layout.group, *(layout.keep or "").split(",")]
    wanted = [name for name in named if name and name not in FOLDER_LEVELS]
    if not wanted:
        return None
    beside_samples = {file for file in listing.files if len(file.parts) == 1} - set(files)
    for file in sorted(beside_samples):
        manifest = Manifest.open(root / file, layout)
        if manifest is not None and any(map(manifest.names.matches, wanted)):
            return manifest
    return None
