//! How the simulated model ends a reply, calls a tool and gets through a grammar.
//!
//! Wherever a grammar lets it stop, it writes words. Anywhere else it takes the shortest way out,
//! so a call has only its required keys and its strings are empty. Like the words, each choice
//! follows from the context alone.

use hearth_kvstore::Token;
use llguidance::{Matcher, toktrie::TokTrie};

use crate::{guide::valid_prefix, runner::Draw};

/// More tokens than it takes to name a tool, or to write a closing tag.
const SHORT_TOKENS: usize = 160;
/// In the order in which they lead out of JSON and of tags.
const WAYS_OUT: &[u8] = b"}]\",</";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manner {
    /// It ends a reply of this length, where it may.
    pub reply_tokens: Option<usize>,
    /// Given the choice, it calls a tool until the prompt has this many messages of results.
    pub calling_turns: usize,
    /// The tool that it then prefers.
    pub tool: Option<String>,
}

impl Manner {
    /// The token to write, given the `word` that the context's `digest` chose.
    pub fn steer(&self, word: Token, digest: u64, draw: &Draw) -> Token {
        let stop = draw.stop_tokens.first().copied().unwrap_or(word);
        let is_long = self.reply_tokens.is_some_and(|tokens| draw.reply.len() >= tokens);
        let Some(guide) = draw.guide else { return if is_long { stop } else { word } };
        let matcher = &mut guide.matcher();
        let Ok(vocabulary) = matcher.tok_env() else { return word };
        let mut pen = Pen { trie: vocabulary.tok_trie(), matcher, word };
        if let Some(token) = self.open_call(&mut pen, draw) {
            return token;
        }
        if pen.matcher.is_accepting().unwrap_or(false) {
            return if is_long || valid_prefix(pen.matcher, &[word]) == 0 { stop } else { word };
        }
        pen.way_out(draw.reply, digest).unwrap_or(word)
    }

    fn open_call(&self, pen: &mut Pen, draw: &Draw) -> Option<Token> {
        if self.calling_turns == 0 || draw.reply.len() > SHORT_TOKENS {
            return None;
        }
        let named = self.tool.iter().flat_map(|tool| {
            [
                format!("<tool_call>\n{{\"name\": \"{tool}\""),
                format!("<tool_call>\n<function={tool}>"),
            ]
        });
        let written = pen.trie.decode(draw.reply);
        let token = named.chain(["<tool_call>".to_owned()]).find_map(|opening| {
            let rest = pen.trie.greedy_tokenize(opening.as_bytes().strip_prefix(&*written)?);
            rest.first().copied().filter(|_| valid_prefix(pen.matcher, &rest) == rest.len())
        })?;
        // The first message may hold the instructions for tools, with an example of a result.
        let messages = draw.prompt.split(|token| draw.stop_tokens.contains(token)).skip(1);
        let results =
            messages.filter(|message| pen.trie.decode_str(message).contains("</tool_response>"));
        (results.take(self.calling_turns).count() < self.calling_turns).then_some(token)
    }
}

struct Pen<'a> {
    matcher: &'a mut Matcher,
    trie: &'a TokTrie,
    word: Token,
}

impl Pen<'_> {
    fn way_out(&mut self, reply: &[Token], digest: u64) -> Option<Token> {
        let forced = self.trie.greedy_tokenize(&self.matcher.compute_ff_bytes());
        if let Some(&token) = forced.first() {
            return Some(token);
        }
        let tail = self.trie.decode(&reply[reply.len().saturating_sub(SHORT_TOKENS)..]);
        for tag in ["\n</parameter>", "</think>"].map(str::as_bytes) {
            let mut begun = (0..tag.len()).rev().filter(|&length| tail.ends_with(&tag[..length]));
            if let Some(token) = begun.find_map(|length| self.close_with(&tag[length..])) {
                return Some(token);
            }
        }
        // JSON's syntax never allows both brackets, so they would only lengthen a string.
        let is_in_string = self.byte(b'}').is_some() && self.byte(b']').is_some();
        let preferred = if is_in_string {
            self.close_with(b"\"")
        } else {
            WAYS_OUT.iter().find_map(|&byte| self.byte(byte))
        };
        preferred.or_else(|| self.any_token(digest))
    }

    /// The first token of `closing`, if that would end a run of free text.
    fn close_with(&mut self, closing: &[u8]) -> Option<Token> {
        let tokens = [self.trie.greedy_tokenize(closing), vec![self.word]].concat();
        (tokens.len() > 1 && valid_prefix(self.matcher, &tokens) == tokens.len() - 1)
            .then(|| tokens[0])
    }

    fn byte(&mut self, byte: u8) -> Option<Token> {
        self.trie.token_id(&[byte]).filter(|&token| valid_prefix(self.matcher, &[token]) == 1)
    }

    /// Picks the plainest token that the grammar allows.
    fn any_token(&mut self, digest: u64) -> Option<Token> {
        let plain =
            [u8::is_ascii_alphanumeric, u8::is_ascii_graphic].into_iter().find_map(|is_plain| {
                let bytes = (0..=u8::MAX).filter(is_plain);
                let allowed: Vec<Token> = bytes.filter_map(|byte| self.byte(byte)).collect();
                (!allowed.is_empty()).then_some(allowed)
            });
        let allowed = plain.or_else(|| Some(self.matcher.compute_mask_or_eos().ok()?.to_list()))?;
        allowed.get((digest as usize).checked_rem(allowed.len())?).copied()
    }
}
