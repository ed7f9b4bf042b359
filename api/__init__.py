"""The REST API. Its views call the same services as the dashboard.

An endpoint is a method of an `ApiView`, decorated with `define_operation` (both in `base.py`). Its
`body` and `query` are `Spec` classes, validated before the method is called, and its `response` is
a `ResponseModel` class. The OpenAPI schema derives from all three: class names are its component
names, and the first sentence of the method's docstring is its summary. A method returns the
`response` class, plain JSON or an HTTP response, and raises a subclass of `ApplicationError`.

Each route in `urls.py` needs a trailing slash and a row in the access control tests.

Commands import only `serializers.base` and `serializers.policies`, so DRF adds nothing to their
start-up time.
"""
