"""A real S3 server, moto's, on the loopback address, and an environment that leads to it alone."""

import contextlib
import logging
import os
import threading
import uuid
from unittest import mock

KEY_ID, SECRET = "dummy-key-id", "dummy-secret-key"


def environment(endpoint):
    """Dummy credentials, and no file or service from which a client could take others."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    return kept | {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def reaching(endpoint, patience=600):
    """On a rank. Failures reach the trainer at once, and it tries again soon."""
    import fsspec
    import s3fs

    from hyper_parallel.train.checkpoint import upload

    with (
        mock.patch.dict(os.environ, environment(endpoint), clear=True),
        mock.patch.dict(fsspec.config.conf, {"s3": {"endpoint_url": endpoint}}, clear=True),
        mock.patch.object(s3fs.S3FileSystem, "retries", 1),
        mock.patch.multiple(upload, _FIRST_PAUSE=0.01, _LONGEST_PAUSE=0.05, _SECONDS_OF_PATIENCE=patience),
    ):
        yield


class Store:
    """`intercept(method, path)` sees each request first. It may wait, or return a message to fail it with."""

    def __init__(self):
        import boto3
        import s3fs  # noqa: F401
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._server = create_backend_app("s3"), make_server("127.0.0.1", 0, self._serve, True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        with mock.patch.dict(os.environ, environment(self.endpoint), clear=True):
            self.client = boto3.Session().client("s3", endpoint_url=self.endpoint)

    def new_bucket(self):
        self.intercept, self.bucket = lambda method, path: None, uuid.uuid4().hex
        self.url = f"s3://{self.bucket}/team/run"
        self.client.create_bucket(Bucket=self.bucket)

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return {each["Key"].removeprefix("team/run/"): each["ETag"] for each in listed}

    def read(self, path):
        return self.client.get_object(Bucket=self.bucket, Key=f"team/run/{path}")["Body"].read()

    def write(self, path, content):
        self.client.put_object(Bucket=self.bucket, Key=f"team/run/{path}", Body=content)

    def steps(self, ending="manifest.json"):
        """The steps of the checkpoints that have a file with that ending."""
        paths = [
            path for path in self.contents() if path.startswith("checkpoints/") and path.endswith(ending)
        ]
        return sorted({int(path.split("/")[1].removeprefix("step-")) for path in paths})

    def close(self):
        self._server.shutdown()

    def _serve(self, request, respond):
        if (message := self.intercept(request["REQUEST_METHOD"], request["PATH_INFO"])) is None:
            return self._moto(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("503 Service Unavailable", [("Content-Type", "application/xml")])
        return [f"<Error><Code>ServiceUnavailable</Code><Message>{message}</Message></Error>".encode()]
