-- about: a parent that must be copied again is renamed, and its child keeps the old name
-- @before
CREATE TABLE p (id INT PRIMARY KEY);
INSERT p VALUES (1);
CREATE TABLE c (id INT PRIMARY KEY, p INT, CONSTRAINT fk FOREIGN KEY (p) REFERENCES p(id));
INSERT c VALUES (1,1);
-- @live
ALTER TABLE p ADD n INT AUTO_INCREMENT UNIQUE;
ALTER TABLE p RENAME TO q;
INSERT q (id) VALUES (2);
INSERT c VALUES (2,2);
