-- about: a cascade rewrites only the key columns that changed, so a child keeps its own spelling of the others
-- @before
CREATE TABLE p (a INT, k VARCHAR(8) CHARSET utf8mb4 COLLATE utf8mb4_bin, PRIMARY KEY (a, k));
CREATE TABLE c (id INT PRIMARY KEY, a INT, k VARCHAR(8) CHARSET utf8mb4 COLLATE utf8mb4_bin,
  FOREIGN KEY (a, k) REFERENCES p (a, k) ON UPDATE CASCADE);
INSERT INTO p VALUES (1, 'a');
INSERT INTO c VALUES (1, 1, 'a  ');
-- @live
UPDATE p SET a = 2;
