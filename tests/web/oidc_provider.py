"""npm's oidc-provider, on `localhost`. For a browser that is another site than 127.0.0.1."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.ports import find_free_port
from tests.prerequisites import require_program

CLIENT_SECRET = "the client's secret"
ACCOUNTS = {
    "subject-1": {"preferred_username": "reader1", "groups": ["Staff", "Radiology"]},
    "subject-2": {"preferred_username": "admin@example.org", "groups": ["Radiology", "PACS"]},
    "subject-3": {"preferred_username": "visitor", "groups": ["Staff", "Radiology students"]},
    "subject-4": {"preferred_username": "reader1", "groups": "Radiology"},
}
READER, ADMINISTRATOR, USER_WITHOUT_ROLE, SAME_NAME_READER = ACCOUNTS


class OidcProvider:
    def __init__(self, directory):
        self.port = find_free_port()
        self.issuer = f"http://localhost:{self.port}"
        self._state_file = directory / "provider.json"
        self._process = None
        self.set_state()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def format_settings(self, issuer=None):
        """Return lines for the `[web]` section."""
        return (
            f'oidc.issuer = "{issuer or self.issuer}"\n'
            'oidc.client_id = "dicomnode"\n'
            f'oidc.client_secret = "{CLIENT_SECRET}"\n'
            'oidc.roles = { Radiology = "reader", PACS = "administrator" }\n'
        )

    def set_state(self, **changes):
        """Replace the script's `State` by the default one with these changes."""
        state = {"accounts": ACCOUNTS, "issues_refresh_tokens": True} | changes
        draft = self._state_file.with_suffix(".draft")
        draft.write_text(json.dumps(state))
        draft.replace(self._state_file)

    def list_token_responses(self):
        lines = Path(f"{self._state_file}.tokens").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def start(self, node_url):
        if not (Path(__file__).parents[2] / "node_modules" / "oidc-provider").exists():
            pytest.skip("needs oidc-provider: install Node.js, and run `npm ci`")
        script = Path(__file__).with_suffix(".js")
        arguments = [str(self.port), f"{node_url}/login/callback", self._state_file]
        with self._state_file.with_suffix(".log").open("a") as log:
            self._process = subprocess.Popen(
                [require_program("node"), script, *arguments],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert any(line == "listening\n" for line in self._process.stdout)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


def submit_account(page, subject):
    """Sign in on the provider's page, in a browser."""
    page.get_by_label("Account").fill(subject)
    page.get_by_role("button", name="Continue").click()
