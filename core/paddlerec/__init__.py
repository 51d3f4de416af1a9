"""Jobs in PaddleRec's layout: a config.yaml beside a static_model.py and a reader."""
