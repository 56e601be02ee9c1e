//! Rewrites Flink's other spellings of nested types to those in angle brackets.
//!
//!     ROW(a INT, b STRING)  =>  ROW<a INT, b STRING>
//!     MULTISET<STRING>      =>  MAP<STRING, INT>
//!     INT ARRAY             =>  INT[]
//!     ROW<a INT NOT NULL>   =>  ROW<a INT>, since Flink does not enforce that either; likewise a field's comment

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

const TYPE_NAMES: &str = "array bigint binary bitmap boolean bytes char date dec decimal double float int integer map \
    multiset numeric real row smallint string text time timestamp timestamp_ltz tinyint varbinary varchar variant";

fn names_type(token: &Token) -> bool {
    matches!(token, Token::Word(word) if TYPE_NAMES.split(' ').any(|it| word.value.eq_ignore_ascii_case(it)))
}

/// Whether the tokens after `ROW(` declare a field. Otherwise they are a value.
fn declares_field<'a>(mut after: impl Iterator<Item = &'a Token>) -> bool {
    let (Some(Token::Word(name)), Some(data_type)) = (after.next(), after.next()) else { return false };
    ![Keyword::NOT, Keyword::CASE, Keyword::INTERVAL, Keyword::SELECT].contains(&name.keyword) && names_type(data_type)
}

pub(super) fn in_angle_brackets(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let keyword = |token: &Token| if let Token::Word(word) = token { word.keyword } else { Keyword::NoKeyword };
    const NESTED: [Keyword; 4] = [Keyword::ARRAY, Keyword::MAP, Keyword::ROW, Keyword::MULTISET];
    if !tokens.iter().any(|it| NESTED.contains(&keyword(&it.token))) {
        return tokens;
    }
    let after =
        |index: usize| tokens[index + 1..].iter().map(|it| &it.token).filter(|it| !matches!(it, Token::Whitespace(_)));
    // For each open bracket of either kind, whether it is rewritten.
    let (mut round, mut angles) = (Vec::new(), Vec::new());
    let (mut rewritten, mut previous) = (Vec::with_capacity(tokens.len()), &Token::EOF);
    for (index, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let is_in_type = !angles.is_empty() || round.last() == Some(&true);
        let mut push = |token| rewritten.push(TokenWithSpan::new(token, *span));
        match token {
            Token::Whitespace(_) => {
                push(token.clone());
                continue;
            }
            _ if keyword(token) == Keyword::MULTISET && after(index).next() == Some(&Token::Lt) => {
                push(Token::make_keyword("MAP"))
            }
            Token::LParen => {
                let is_type = keyword(previous) == Keyword::ROW && declares_field(after(index));
                round.push(is_type);
                push(if is_type { Token::Lt } else { Token::LParen });
            }
            Token::RParen => push(if round.pop() == Some(true) { Token::Gt } else { Token::RParen }),
            Token::Lt
                if NESTED.contains(&keyword(previous))
                    && (after(index).next().is_some_and(names_type)
                        || keyword(previous) == Keyword::ROW && declares_field(after(index))) =>
            {
                angles.push(keyword(previous) == Keyword::MULTISET);
                push(Token::Lt);
            }
            Token::Gt | Token::ShiftRight if !angles.is_empty() => {
                for _ in 0..=usize::from(*token == Token::ShiftRight) {
                    if angles.pop() == Some(true) {
                        [Token::Comma, Token::make_keyword("INT")].into_iter().for_each(&mut push);
                    }
                    push(Token::Gt);
                }
            }
            Token::SingleQuotedString(_) if is_in_type => {}
            _ if is_in_type && matches!(keyword(token), Keyword::NOT | Keyword::NULL) => {}
            _ if keyword(token) == Keyword::ARRAY
                && (names_type(previous) || *previous == Token::RParen)
                && matches!(after(index).next(), Some(Token::Comma | Token::RParen | Token::Gt)) =>
            {
                [Token::LBracket, Token::RBracket].into_iter().for_each(push)
            }
            _ => push(token.clone()),
        }
        previous = token;
    }
    rewritten
}
