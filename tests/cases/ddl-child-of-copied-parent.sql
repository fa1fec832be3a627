-- about: a new child refers to a column that its parent gets only by being copied again
-- @before
CREATE TABLE p (name VARCHAR(10));
INSERT p VALUES ('a'),('b');
-- @live
ALTER TABLE p ADD id INT AUTO_INCREMENT PRIMARY KEY;
CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p(id));
INSERT c VALUES (1,1);
