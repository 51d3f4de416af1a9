runner:
  train_data_dir: "../ads/day1"
  train_reader_path: "click_reader"
  train_batch_size: 50
  epochs: 2

hyper_parameters:
  optimizer:
    learning_rate: 0.02
    decay: 0.99
  tables: {user: 200, ad: 100, site: 20}
  width: 4
