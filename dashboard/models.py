from django.db import models


class Submission(models.Model):
    """One submission of a form. See `IdempotentFormMiddleware`."""

    key = models.CharField(max_length=64, primary_key=True)
    # Empty while the first request is in progress.
    encrypted_response = models.BinaryField(default=b"")
    expires_at = models.DateTimeField(db_index=True)
