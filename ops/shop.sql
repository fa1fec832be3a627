-- The demo's source: a small shop, and a procedure that takes orders.
CREATE DATABASE shop CHARACTER SET utf8mb4 COLLATE utf8mb4_general_ci;
USE shop;

CREATE TABLE customer (id INT PRIMARY KEY, name VARCHAR(40) NOT NULL, email VARCHAR(60) NOT NULL UNIQUE);
CREATE TABLE product (id INT PRIMARY KEY, title VARCHAR(40) NOT NULL, price DECIMAL(8,2) NOT NULL, stock INT NOT NULL);
CREATE TABLE purchase (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    customer INT NOT NULL,
    product INT NOT NULL,
    quantity TINYINT NOT NULL,
    placed DATETIME(3) NOT NULL,
    KEY (customer)
);

CREATE TEMPORARY TABLE number (n INT);
INSERT INTO number
WITH RECURSIVE up (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < 1000) SELECT n FROM up;
INSERT INTO product SELECT n, CONCAT('Product ', n), n / 7, 10000 FROM number;
INSERT INTO customer SELECT n, CONCAT('Customer ', n), CONCAT('customer', n, '@example.com') FROM number;
INSERT INTO purchase (customer, product, quantity, placed)
SELECT customer.id, product.id, 1 + (customer.id + product.id) % 5, NOW(3) - INTERVAL customer.id * product.id MINUTE
FROM customer, product;

DELIMITER //
CREATE PROCEDURE take_order()
BEGIN
    DECLARE chosen INT DEFAULT 1 + FLOOR(RAND() * 1000);
    START TRANSACTION;
    INSERT INTO purchase (customer, product, quantity, placed) VALUES (1 + FLOOR(RAND() * 1000), chosen, 1, NOW(3));
    UPDATE product SET stock = stock - 1 WHERE id = chosen;
    COMMIT;
    DO SLEEP(0.005);
END//
