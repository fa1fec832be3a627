-- about: a parent that must be copied again renames the column that a live child refers to
-- @before
CREATE TABLE p (id INT PRIMARY KEY);
INSERT p VALUES (1);
CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p(id));
INSERT c VALUES (1,1);
-- @live
ALTER TABLE p ADD n INT AUTO_INCREMENT UNIQUE;
ALTER TABLE p RENAME COLUMN id TO pid;
INSERT p (pid) VALUES (2);
INSERT c VALUES (2,2);
