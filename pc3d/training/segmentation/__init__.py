"""The segmentation task: cloud cache, crops, augmentation and losses."""
