"""What all matchers share: validation of a pair, its disparity range, strips, and semi-global matching."""
