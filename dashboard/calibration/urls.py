from django.urls import path

from dashboard.calibration import views

urlpatterns = [
    path("review/calibration", views.list_calibrations, name="list"),
    path("review/calibration/<uuid:pk>", views.show_calibration, name="detail"),
]
