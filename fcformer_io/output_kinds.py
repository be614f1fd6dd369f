"""The kinds of file that commands write, each with the signature that identifies one as an output of this package.

`FileKind.has_signature` decides whether a file may be replaced. Released files contain these signatures, so none
can change. Each is part of its format's content, since a CSV or COCO file has no field for a separate marker.
"""

from fcformer_io.outputs import FileKind

MODEL_CARD_KIND = FileKind(
    "a model card",
    (".md",),
    b"<!-- Written by fcformer, and again with each report. Delete this line to keep your changes. -->",
)
KEYPOINTS_KIND = FileKind("keypoints", (".json",), b'"category_id":1,"keypoints":[')
HITS_KIND = FileKind("the hits", (), b'"query","rank","row","path"')
REPORT_KIND = FileKind("a page", (".html", ".htm"), b'<meta name="format_version"')
REVIEW_PAGE_KIND = FileKind("a page", (".html", ".htm"), b"script-src 'unsafe-inline'\">\n<title>Review ")
COPY_MANIFEST_KIND = FileKind("a manifest", (), b'"queries_only"')
LIBRARY_KIND = FileKind("a library", (), b"\x89OIL\r\n\x1a\n")
CALIBRATION_KIND = FileKind("a calibration", (".json",), b'"crops_each":')
EMBEDDINGS_KIND = FileKind("embeddings", (".npz",), b"parts.npy")
ONNX_KIND = FileKind("an export", (".onnx",), b"dot product of unit-length features")
FIGURE_KIND = FileKind("a figure", (".png", ".jpg", ".jpeg"), b"Drawn by fcformer")
