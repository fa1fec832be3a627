//! Keywords, names and lists, over a lexer. A parser is cheap to copy, which is how it looks ahead.

use rowbus_model::TableName;

use super::lexer::{Lexer, Token};

#[derive(Debug, Clone)]
pub(super) struct Parser<'a> {
    pub tokens: Lexer<'a>,
    /// Of names that have none.
    pub database: Option<&'a str>,
    pub lower_case_names: bool,
}

impl<'a> Parser<'a> {
    pub fn peek(&self) -> Option<Token<'a>> {
        self.tokens.clone().next()
    }

    /// Takes all of a phrase or nothing. Its words are separated by spaces, and alternatives for a word by `|`.
    pub fn eat(&mut self, phrase: &str) -> bool {
        let mut ahead = self.tokens.clone();
        let found = phrase.split(' ').all(|keywords| ahead.next().is_some_and(|token| token.is(keywords)));
        if found {
            self.tokens = ahead;
        }
        found
    }

    pub fn sees(&self, phrase: &str) -> bool {
        self.clone().eat(phrase)
    }

    pub fn eat_symbol(&mut self, symbol: u8) -> bool {
        self.peek() == Some(Token::Symbol(symbol)) && self.tokens.next().is_some()
    }

    /// Goes to just after the next occurrence of a phrase, or else to the end.
    pub fn skip_past(&mut self, phrase: &str) -> bool {
        while !self.eat(phrase) {
            match self.tokens.next() {
                None => return false,
                // What follows a dot is a name, however it is spelled.
                Some(Token::Symbol(b'.')) => _ = self.tokens.next(),
                Some(_) => {}
            }
        }
        true
    }

    pub fn contains(&self, phrase: &str) -> bool {
        self.clone().skip_past(phrase)
    }

    /// Takes one token, or a whole bracket.
    pub fn skip_term(&mut self) -> Option<()> {
        let mut depth = 0usize;
        loop {
            match self.tokens.next()? {
                Token::Symbol(b'(') => depth += 1,
                Token::Symbol(b')') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 {
                return Some(());
            }
        }
    }

    /// Takes what comes before the next comma or closing bracket at this depth.
    pub fn clause(&mut self) -> Self {
        let start = self.clone();
        while !matches!(self.peek(), Some(Token::Symbol(b',' | b')'))) && self.skip_term().is_some() {}
        Self { tokens: start.tokens.until(self.tokens.offset()), ..start }
    }

    /// Double quotes count whatever the mode, since `SET STATEMENT` logs another mode than the one that it parsed in.
    pub fn name(&mut self) -> Option<String> {
        let charset = self.tokens.dialect.charset;
        match self.tokens.next()? {
            Token::Word(word) => charset.decode(word),
            Token::Quoted(b'`', inner) => Some(charset.decode(inner)?.replace("``", "`")),
            Token::Quoted(b'"', inner) => Some(charset.decode(inner)?.replace("\"\"", "\"")),
            _ => None,
        }
    }

    /// Of a database or a table, as the server stores it.
    pub fn stored_name(&mut self) -> Option<String> {
        self.name().map(|name| if self.lower_case_names { name.to_lowercase() } else { name })
    }

    pub fn table(&mut self) -> Option<TableName> {
        // `.name` is an old way to write `name`.
        self.eat_symbol(b'.');
        let first = self.stored_name()?;
        Some(match self.eat_symbol(b'.') {
            true => TableName::new(first, self.stored_name()?),
            false => TableName::new(self.database?, first),
        })
    }

    /// Items with commas between them.
    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat_symbol(b',') {
            items.push(item(self)?);
        }
        Some(items)
    }

    /// MariaDB's limit on waiting for a table's lock.
    pub fn skip_wait(&mut self) {
        if !self.eat("NOWAIT") && self.eat("WAIT") {
            self.tokens.next();
        }
    }
}
