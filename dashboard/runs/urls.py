from django.urls import path

from dashboard.runs import views

urlpatterns = [
    path("runs", views.list_runs, name="list"),
    path("runs/new", views.start_run, name="new"),
    path("runs/new/estimate", views.show_run_estimate, name="estimate"),
    path("runs/delete", views.delete_old_runs, name="delete_old"),
    path("runs/<key>", views.show_run, name="detail"),
    path("runs/<key>/assertions", views.show_run_assertions, name="assertions"),
    path("runs/<key>/metadata", views.show_run_metadata, name="metadata"),
    path("runs/<key>/history", views.show_gate_history, name="history"),
    path("runs/<key>/setup", views.show_run_setup, name="setup"),
    path("runs/<key>/export", views.export_run, name="export"),
    path("runs/<key>/cancel", views.cancel_run, name="cancel"),
    path("runs/<key>/resume", views.resume_run, name="resume"),
    path("runs/<key>/retry", views.retry_run, name="retry"),
    path("runs/<key>/regrade", views.regrade_run, name="regrade"),
    path("runs/<key>/regrade/estimate", views.show_regrade_estimate, name="regrade_estimate"),
    path("runs/<key>/pin", views.pin_run, name="pin"),
    path("runs/<key>/unpin", views.unpin_run, name="unpin"),
    path("runs/<key>/delete", views.delete_run, name="delete"),
]
