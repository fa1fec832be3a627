-- about: a constraint takes a name that a table waiting for its copy still holds on the target
-- @before
CREATE TABLE p (id INT PRIMARY KEY);
INSERT p VALUES (1);
CREATE TABLE c (p INT, CONSTRAINT fk FOREIGN KEY (p) REFERENCES p(id), CONSTRAINT ck CHECK (p>0));
INSERT c VALUES (1);
-- @live
ALTER TABLE c ADD id INT AUTO_INCREMENT PRIMARY KEY;
DROP TABLE c;
CREATE TABLE d (p INT, CONSTRAINT fk FOREIGN KEY (p) REFERENCES p(id), CONSTRAINT ck CHECK (p>0));
INSERT d VALUES (1);
