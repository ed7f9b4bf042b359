"""The documented limits. Input that exceeds one is rejected with a message that names it."""

MAX_CASES = 1_000_000
MAX_FILE_BYTES = 1_000_000_000
MAX_UPLOAD_BYTES = 100_000_000
MAX_FIELD_CHARS = 4_000_000
MAX_ASSERTIONS = 200
MAX_DEPTH = 64
MAX_SAMPLES = 20
MAX_TARGETS = 20
MAX_REVIEWERS = 10
MAX_RATIONALE_CHARS = 10_000
MAX_NAME_CHARS = 200
# Per kind and severity, so that many warnings cannot displace a critical finding.
MAX_FINDINGS = 100
# For one image, and for the images of one case together.
MAX_IMAGE_BYTES = 20_000_000
