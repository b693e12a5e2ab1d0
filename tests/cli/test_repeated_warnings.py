import logging

from pc3d.cli.repeated_warnings import limit_repeated_warnings


def test_repeated_warnings_are_counted(caplog):
    log = logging.getLogger("pc3d")
    with limit_repeated_warnings():
        for index in range(10):
            log.warning("cloud %d", index)
        log.warning("another cause")
    assert caplog.messages == ["cloud 0", "cloud 1", "cloud 2", "another cause", "Similar warnings omitted: 7."]
    assert not log.filters
