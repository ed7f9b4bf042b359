from django.urls import path
from django.views.generic import RedirectView

from dashboard.overview import views

urlpatterns = [
    path("", views.show_home, name="home"),
    path("suites", RedirectView.as_view(pattern_name="home"), name="all_suites"),
    path("suites/<uuid:pk>", views.show_suite, name="suite"),
    path("watch", views.poll_runs, name="poll_runs"),
]
