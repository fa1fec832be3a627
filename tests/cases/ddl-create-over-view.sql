-- about: CREATE TABLE IF NOT EXISTS is logged although a view has the name, and makes no table
-- @before
CREATE TABLE item (id INT PRIMARY KEY);
-- @live
CREATE VIEW shown AS SELECT * FROM item;
CREATE TABLE IF NOT EXISTS shown (a INT);
INSERT shown VALUES (3);
CREATE TABLE IF NOT EXISTS fresh (a INT);
INSERT fresh VALUES (4);
