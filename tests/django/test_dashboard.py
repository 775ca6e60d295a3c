"""The dashboard mounted in a Django project, in a process of its own."""

import textwrap

import pytest

pytestmark = pytest.mark.slow

SOURCE = """
    import html
    import re

    from django.contrib import admin
    from django.contrib.auth.models import Permission, User
    from django.test import Client, TestCase, override_settings
    from django.urls import path

    from asyncqueue.django import app
    from asyncqueue.django.dashboard import dashboard_urls
    from asyncqueue.testing import Harness

    FORM = "application/x-www-form-urlencoded"


    async def is_ada(request):
        return await User.objects.filter(pk=request.user.pk, username="ada").aexists()


    urlpatterns = [
        path("jobs/", dashboard_urls()),
        path("view/", dashboard_urls(can_view=is_ada)),
        path("change/", dashboard_urls(can_view=lambda r: True, can_change=lambda r: is_ada(r))),
        path("truthy/", dashboard_urls(can_view=lambda request: request.user)),
        path("admin/", admin.site.urls),
    ]


    def user(name, *permissions, **rights):
        made = User.objects.create_user(name, password="pw", **{"is_staff": True, **rights})
        made.user_permissions.set(Permission.objects.get(codename=each) for each in permissions)
        client = Client(enforce_csrf_checks=True)
        client.force_login(made)
        return client


    def post(client, address, body="queue=default", site="same-origin", **options):
        return client.post(address, body, FORM, headers={"sec-fetch-site": site}, **options)


    def rights(client, root="/jobs/"):
        return client.get(root).status_code, post(client, f"{root}resume").status_code


    @override_settings(
        ROOT_URLCONF=__name__, PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"]
    )
    class Dashboard(TestCase):
        def setUp(self):
            self.enterContext(Harness(app))
            self.job = app.enqueue_sync("t", {"card": "4242"})

        def test_whoever_is_not_staff_is_sent_to_the_login(self):
            for client in (Client(), user("guest", "view_job", is_staff=False)):
                for page in ("", f"job?id={self.job.id}", "static/base.css"):
                    assert client.get(f"/jobs/{page}").url.startswith("/admin/login/")
                assert post(client, "/jobs/pause").status_code == 302

        def test_staff_need_a_permission(self):
            assert rights(user("staff")) == (403, 403)
            assert rights(user("viewer", "view_job")) == (200, 403)
            assert rights(user("operator", "change_job")) == (200, 303)
            assert rights(user("root", is_superuser=True)) == (200, 303)

        def test_checks_may_be_async_and_only_true_admits(self):
            ada, bob = user("ada"), user("bob")
            assert (rights(ada, "/view/"), rights(bob, "/view/")) == ((200, 403), (403, 403))
            assert (rights(ada, "/change/"), rights(bob, "/change/")) == ((200, 303), (200, 403))
            assert rights(ada, "/truthy/") == (403, 403)

        def test_pages_and_actions_work_from_its_own_pages(self):
            root = user("root", is_superuser=True)
            for page in ("tasks", "workers", "schedules", "jobs?queue=default&state=waiting"):
                assert root.get(f"/jobs/{page}").status_code == 200
            assert root.get("/jobs/static/base.css")["content-type"].startswith("text/css")
            assert root.get("/jobs/nosuch").status_code == 404
            page = root.get(f"/jobs/job?queue=default&id={self.job.id}").content.decode()
            assert "4242" in page
            address = "/jobs/" + html.unescape(re.search(r'action="./(cancel[^"]*)', page)[1])
            before = re.search(r'name="before" value="([^"]*)', page)[1].replace("+", "%2B")
            form = f"queue=default&state=waiting&id={self.job.id}&before={before}"
            assert post(root, address, form, site="cross-site").status_code == 403
            self.assertContains(post(root, address, form, follow=True), "Cancelled 1 job.")

        def test_a_post_after_the_session_expired_leads_to_the_login_and_then_the_page(self):
            user("root", is_superuser=True)
            client = Client()
            login = post(client, "/jobs/pause?back=./workers").url
            page = client.post(login, {"username": "root", "password": "pw"}, follow=True)
            assert page.request["PATH_INFO"] == "/jobs/workers"
            self.assertContains(page, "Nothing changed")
"""


def test_the_dashboard_behind_the_admins_login(run, shop):
    (shop / "dashboard_checks.py").write_text(textwrap.dedent(SOURCE))
    assert "Ran 5 tests" in run("manage.py", "test", "--noinput", "dashboard_checks")
