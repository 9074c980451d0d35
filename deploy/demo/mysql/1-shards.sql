-- One table of orders, in two shards that each count their ids from 1.

CREATE DATABASE IF NOT EXISTS demo_shop_1;
CREATE TABLE IF NOT EXISTS demo_shop_1.orders_1 (
  id BIGINT AUTO_INCREMENT PRIMARY KEY,
  user_id BIGINT NOT NULL,
  country CHAR(2) NOT NULL,
  state ENUM('new', 'paid', 'shipped') NOT NULL DEFAULT 'new',
  total DECIMAL(10, 2) NOT NULL,
  placed_at TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
  KEY (state)
);

CREATE DATABASE IF NOT EXISTS demo_shop_2;
CREATE TABLE IF NOT EXISTS demo_shop_2.orders_2 LIKE demo_shop_1.orders_1;
