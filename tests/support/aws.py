"""A local mock of AWS."""

import logging
from contextlib import contextmanager

import pytest

from support.processes import find_free_port


@contextmanager
def start_mock_aws():
    """A local stand-in for AWS, with the bucket `bucket`. Yields the function that makes a client of it."""
    import boto3
    from moto.server import ThreadedMotoServer

    from raybat import storage

    port = find_free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-west-2",
    }
    with pytest.MonkeyPatch.context() as patch:
        for key, value in environment.items():
            patch.setenv(key, value)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        storage._filesystem.cache_clear()
        client = boto3.Session().client
        if not client("s3").list_buckets()["Buckets"]:
            client("s3").create_bucket(Bucket="bucket", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})
        yield client
        server.stop()
