from django.urls import path

from dashboard.review import views

urlpatterns = [
    path("review", views.show_queue, name="queue"),
    path("review/start", views.start_review_session, name="start"),
    path("review/undo", views.undo_last_review, name="undo"),
    path("review/suites/<uuid:pk>/reveal", views.reveal_results, name="reveal"),
    path("review/items/<int:pk>", views.rate_item, name="item"),
    path("review/items/<int:pk>/skip", views.skip_answer, name="skip"),
    path("review/items/<int:pk>/hold", views.renew_lock, name="renew_lock"),
    path("review/batches", views.list_batches, name="batches"),
    path("review/batches/new", views.create_batch, name="new_batch"),
    path("review/batches/<int:pk>", views.show_batch, name="batch"),
    path("review/batches/<int:pk>/people", views.reassign_batch, name="reassign_batch"),
    path("review/batches/<int:pk>/close", views.close_batch, name="close_batch"),
    path("review/batches/<int:pk>/download", views.download_batch, name="download_batch"),
    path("review/answers/<int:pk>/overrule", views.override_result, name="override"),
    path("review/answers/<int:pk>/regression", views.add_regression, name="regression"),
    path(
        "review/answers/<int:pk>/regression-row",
        views.download_regression_case,
        name="regression_row",
    ),
    path("review/reviews/<int:pk>/withdraw", views.withdraw_review, name="withdraw"),
]
