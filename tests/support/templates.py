from django.template import Context, Template
from django.test import RequestFactory


def render_template(source, url="/", **context):
    request = RequestFactory().get(url)
    return Template("{% load ui %}" + source).render(Context({"request": request, **context}))
