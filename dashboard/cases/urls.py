from django.urls import path

from dashboard.cases import views

urlpatterns = [
    path("runs/<str:key>/cases/<int:number>", views.show_case, name="detail"),
    path("images/<slug:digest>", views.show_image, name="image"),
]
