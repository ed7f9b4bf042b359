"""The webhooks page, for admins."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods, require_POST

from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import PermissionCode, require_permission
from dashboard.forms import ServiceForm
from engine.core.exceptions import ApplicationError
from engine.core.limits import MAX_NAME_CHARS
from webhooks import services
from webhooks.models import Delivery, Webhook

_MAX_LISTED_DELIVERIES = 20


class WebhookForm(ServiceForm):
    name = forms.CharField(max_length=MAX_NAME_CHARS)
    url = forms.CharField(
        label="URL", max_length=2000, help_text="Stored encrypted. A Slack incoming webhook works."
    )


@require_permission(PermissionCode.ADMINISTER)
@never_cache
@require_http_methods(["GET", "POST"])
def list_webhooks(request: SignedInRequest) -> HttpResponse:
    form, secret = WebhookForm(request.POST or None), None
    if form.is_valid():
        try:
            _, secret = services.create_webhook(**form.cleaned_data)
            form = WebhookForm()
        except ApplicationError as error:
            form.add_problems(error.problems)
    deliveries = Delivery.objects.select_related("webhook").order_by("-created_at")[
        :_MAX_LISTED_DELIVERIES
    ]
    context = {
        "form": form,
        "secret": secret,
        "webhooks": Webhook.objects.order_by("name"),
        "deliveries": deliveries,
        "has_unattempted": any(delivery.due_at and not delivery.outcome for delivery in deliveries),
        "has_unfinished": any(delivery.due_at for delivery in deliveries),
    }
    return render(request, "webhooks/list.html", context)


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def ping_webhook(request: SignedInRequest, pk: int) -> HttpResponse:
    with flash_errors(request):
        services.enqueue_ping(webhook=get_object_or_404(Webhook, pk=pk))
        messages.success(request, "A test event is queued. See the latest deliveries.")
    return redirect("webhooks:list")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def enable_webhook(request: SignedInRequest, pk: int) -> HttpResponse:
    services.enable_webhook(webhook=get_object_or_404(Webhook, pk=pk))
    messages.success(request, "The webhook is enabled. It receives events from now on.")
    return redirect("webhooks:list")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def delete_webhook(request: SignedInRequest, pk: int) -> HttpResponse:
    get_object_or_404(Webhook, pk=pk).delete()
    messages.success(request, "The webhook is deleted.")
    return redirect("webhooks:list")
