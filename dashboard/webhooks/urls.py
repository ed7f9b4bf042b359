from django.urls import path

from dashboard.webhooks import views

urlpatterns = [
    path("settings/webhooks", views.list_webhooks, name="list"),
    path("settings/webhooks/<int:pk>/test", views.ping_webhook, name="test"),
    path("settings/webhooks/<int:pk>/enable", views.enable_webhook, name="enable"),
    path("settings/webhooks/<int:pk>/delete", views.delete_webhook, name="delete"),
]
