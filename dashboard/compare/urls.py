from django.urls import path

from dashboard.compare import views

urlpatterns = [
    path("compare", views.show_comparison, name="runs"),
    path("compare/pairwise", views.run_pairwise_judge, name="pairwise"),
    path("compare/pairwise/estimate", views.show_pairwise_estimate, name="pairwise_estimate"),
    path("matrix/<uuid:key>", views.show_matrix, name="matrix"),
    path("matrix/<uuid:key>/cancel", views.cancel_matrix, name="cancel_matrix"),
    path("suites/<uuid:pk>/matrix/estimate", views.show_matrix_estimate, name="matrix_estimate"),
    path("suites/<uuid:pk>/matrix", views.create_matrix, name="new_matrix"),
]
