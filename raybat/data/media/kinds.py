"""What a file's name says that it holds. A file that is no video, no image and not `no sample` is of unknown kind."""

UNKNOWN_KIND = "is of a kind that raybat does not read"  # the reason why such a file is skipped

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3gpp", ".3g2", ".3gp2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".mts", ".m2ts", ".m2t", ".ts", ".mpg", ".mpeg", ".mpe", ".m2v", ".vob", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mxf", ".dv", ".y4m", ".h264", ".264", ".h265", ".265", ".hevc"),
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pnm"),
)
_ANIMATION_SUFFIXES = (".gif", ".webp", ".apng")
_NO_SAMPLE_SUFFIXES = (
    # Text, lists and tables
    *(".txt", ".md", ".rst", ".log", ".lst", ".list", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml"),
    *(".xml", ".ini", ".cfg", ".conf", ".xls", ".xlsx", ".ods", ".parquet", ".feather", ".arrow", ".db", ".sqlite"),
    # Documents, and what cameras and downloads leave beside a file
    *(".html", ".htm", ".css", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".ppt", ".pptx", ".tex", ".bib", ".cff"),
    *(".srt", ".vtt", ".xmp", ".aae", ".thm", ".cpi", ".mpl", ".bdm", ".nfo", ".url", ".lnk", ".torrent", ".lock"),
    *(".md5", ".sha1", ".sha256", ".metadata", ":zone.identifier"),
    # Code
    *(".py", ".pyc", ".ipynb", ".sh", ".bat", ".ps1", ".js", ".m", ".r", ".c", ".cpp", ".h", ".exe", ".dll", ".so"),
    # Archives
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"),
    # Arrays, landmarks and weights
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pickle", ".pts", ".mdb", ".tfrecord"),
    *(".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".pb", ".caffemodel", ".prototxt"),
    # Audio
    *(".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".oga", ".opus", ".wma", ".aif", ".aiff", ".amr"),
)
_NO_SAMPLE_NAMES = {"readme", "license", "licence", "copying", "notice", "makefile", "md5sums", "sha256sums"}


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def can_be_animated(path: str) -> bool:
    """Whether images of this kind commonly hold several frames."""
    return path.lower().endswith(_ANIMATION_SUFFIXES)


def is_no_sample(path: str) -> bool:
    """Whether the name is that of something which is known to be no picture at all."""
    name = path.rpartition("/")[2].lower()
    return name.endswith(_NO_SAMPLE_SUFFIXES) or name in _NO_SAMPLE_NAMES
