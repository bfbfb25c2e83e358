"""What each Circle op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.circle.lower import attention, normalization  # noqa: F401
