"""Pages for sign-in, passwords, user administration and API tokens."""

from typing import Any

from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.views import LoginView
from django.core.exceptions import NON_FIELD_ERRORS
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import get_script_prefix
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from accounts.forms import (
    ChangePasswordForm,
    InvitationForm,
    NewAccountForm,
    NewPasswordForm,
    RoleForm,
    SignInForm,
    TokenForm,
)
from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import ROLE_DESCRIPTIONS, PermissionCode, require_permission
from accounts.services import (
    create_invitation,
    create_reset_link,
    create_token,
    deactivate_user,
    find_link,
    list_admins,
    list_manageable_tokens,
    list_pending_invitations,
    list_users,
    reactivate_user,
    redeem_link,
    revoke_token,
    set_user_password,
    set_user_role,
)
from accounts.throttling import WINDOW_MINUTES
from engine.core.exceptions import ApplicationError, InvalidInputError


@require_permission(PermissionCode.ADMINISTER)
def manage_users(request: SignedInRequest) -> HttpResponse:
    form = InvitationForm(request.POST or None)
    if not form.is_valid():
        return _render_users_page(request, form=form)
    path = create_invitation(creator=request.user, **form.cleaned_data)
    return _render_users_page(request, link=request.build_absolute_uri(path))


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def change_role(request: SignedInRequest, pk: int) -> HttpResponse:
    user, form = get_object_or_404(list_users(), pk=pk), RoleForm(request.POST)
    with flash_errors(request):
        if not form.is_valid():
            raise InvalidInputError("Choose one of the listed roles.", code="invalid_choice")
        set_user_role(user=user, role=form.cleaned_data["role"])
        messages.success(request, f"{user} now has the {form.cleaned_data['role']} role.")
    # An admin who demoted themselves can no longer open the users page.
    request.user.refresh_from_db()
    is_still_admin = request.user.has_perm(PermissionCode.ADMINISTER)
    return redirect("accounts:people" if is_still_admin else get_script_prefix())


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def deactivate_account(request: SignedInRequest, pk: int) -> HttpResponse:
    user = get_object_or_404(list_users(), pk=pk)
    with flash_errors(request):
        deactivate_user(user=user)
        messages.success(request, f"{user} is deactivated, and their tokens are revoked.")
    return redirect("accounts:people")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def reactivate_account(request: SignedInRequest, pk: int) -> HttpResponse:
    user = get_object_or_404(list_users(), pk=pk)
    reactivate_user(user=user)
    messages.success(request, f"{user} can sign in again.")
    return redirect("accounts:people")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def reset_password(request: SignedInRequest, pk: int) -> HttpResponse:
    user = get_object_or_404(list_users(), pk=pk)
    with flash_errors(request):
        path = create_reset_link(user=user, creator=request.user)
        return _render_users_page(request, link=request.build_absolute_uri(path), reset_for=user)
    return redirect("accounts:people")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def withdraw_invitation(request: SignedInRequest, pk: int) -> HttpResponse:
    if list_pending_invitations().filter(pk=pk).delete()[0]:
        messages.success(request, "The invitation is withdrawn.")
    else:
        messages.warning(request, "That invitation was already used, withdrawn or expired.")
    return redirect("accounts:people")


@never_cache
def _render_users_page(request: SignedInRequest, **extra_context: object) -> HttpResponse:
    """Render the users page. A new link is shown directly: a redirect would have to store it."""
    context = {
        "users": list_users(),
        "invitations": list_pending_invitations().select_related("creator"),
        "admin_count": list_admins().count(),
        "roles": ROLE_DESCRIPTIONS.items(),
        "form": InvitationForm(),
    }
    return render(request, "accounts/users.html", context | extra_context)


class SignInView(LoginView):
    form_class = SignInForm
    template_name = "accounts/login.html"

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(**kwargs, has_admin=list_admins().exists())

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        # No other job deletes expired sessions, so do it whenever a session is created.
        self.request.session.clear_expired()
        return super().form_valid(form)

    def form_invalid(self, form: AuthenticationForm) -> HttpResponse:
        response = super().form_invalid(form)
        if form.has_error(NON_FIELD_ERRORS, "throttled"):
            response.status_code = 429
            response["Retry-After"] = WINDOW_MINUTES * 60
        return response


@login_not_required
@never_cache
def accept_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Show or submit a one-time link's form. Only POST redeems it: chat apps prefetch links."""
    link = find_link(secret)
    if link is None:
        return render(request, "accounts/link_gone.html", status=410)
    data = request.POST or None
    form = NewPasswordForm(data, user=link.user) if link.user else NewAccountForm(data)
    if form.is_valid():
        username, password = form.user.username, form.cleaned_data["password"]
        try:
            user = redeem_link(link=link, username=username, password=password)
        except ApplicationError as error:
            form.add_error(None, str(error))
        else:
            login(request, user)
            return redirect(get_script_prefix())
    return render(request, "accounts/join.html", {"form": form, "link": link})


def change_password(request: SignedInRequest) -> HttpResponse:
    form = ChangePasswordForm(request.POST or None, user=request.user)
    if not form.is_valid():
        return render(request, "accounts/password.html", {"form": form})
    set_user_password(user=request.user, password=form.cleaned_data["password"])
    update_session_auth_hash(request, request.user)
    messages.success(request, "Your password is changed, and your other sessions have ended.")
    return redirect("accounts:password")


@never_cache
def manage_tokens(request: SignedInRequest) -> HttpResponse:
    """List and create API tokens. Users see their own tokens; admins see all."""
    form, raw_token = TokenForm(request.POST or None, creator=request.user), None
    if form.is_valid():
        raw_token = create_token(creator=request.user, **form.cleaned_data)
        form = TokenForm(creator=request.user)
    context = {
        "form": form,
        "new_token": raw_token,
        "tokens": list_manageable_tokens(request.user),
    }
    return render(request, "accounts/tokens.html", context)


@require_POST
def revoke_api_token(request: SignedInRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(list_manageable_tokens(request.user), pk=pk)
    revoke_token(token=token)
    messages.success(request, f"The token “{token.name}” is revoked.")
    return redirect("accounts:tokens")
