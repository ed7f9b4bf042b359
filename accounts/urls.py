from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import LogoutView
from django.urls import path

from accounts import views

app_name = "accounts"
urlpatterns = [
    path("login", views.SignInView.as_view(), name="login"),
    path("logout", login_not_required(LogoutView.as_view()), name="logout"),
    path("join/<str:secret>", views.accept_link, name="join"),
    path("settings/password", views.change_password, name="password"),
    path("settings/tokens", views.manage_tokens, name="tokens"),
    path("settings/tokens/<int:pk>/revoke", views.revoke_api_token, name="revoke"),
    path("settings/people", views.manage_users, name="people"),
    path("settings/people/<int:pk>/role", views.change_role, name="role"),
    path("settings/people/<int:pk>/deactivate", views.deactivate_account, name="deactivate"),
    path("settings/people/<int:pk>/reactivate", views.reactivate_account, name="reactivate"),
    path("settings/people/<int:pk>/reset", views.reset_password, name="reset"),
    path("settings/invitations/<int:pk>/withdraw", views.withdraw_invitation, name="withdraw"),
]
