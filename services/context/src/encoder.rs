//! Turns a template's output into ids: the tokenizer's own, except that escaped text stays text.
//!
//! A prompt is encoded in parts, and a SentencePiece tokenizer puts a space before each. That space
//! is kept only where the whole text would have it.

use std::sync::Arc;

use tokenizers::piece_normalizers::PrependScheme;
use tokenizers::pipeline::PieceNormalizer;
use tokenizers::{EncodeOptions, Tokenizer};

use crate::escape::{Controls, MARK, unescape};
use crate::vocabulary::{Vocabulary, is_byte_level};
use crate::{LoadError, Token};

/// Tags that steer a model, though its tokenizer may not call them special.
const MARKER_NAMES: [&str; 4] = ["think", "tool_call", "tool_response", "tools"];

pub(crate) struct Encoder {
    tokenizer: Tokenizer,
    vocabulary: Arc<Vocabulary>,
    /// The special tokens and the markers.
    pub controls: Controls,
    /// For each id, whether it is one of those.
    control_ids: Vec<bool>,
    /// The markers alone. The tokenizer cannot be told to overlook them.
    markers: Controls,
}

#[derive(Clone, Copy, PartialEq)]
enum Spellings {
    AsControlTokens,
    AsText,
}

/// What comes just before a part of a prompt.
#[derive(Clone, Copy)]
enum After {
    Nothing,
    Control,
    Text,
}

fn is_marker(spelling: &str) -> bool {
    let name =
        spelling.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
    name.starts_with(['|', '｜']) || MARKER_NAMES.contains(&name.trim_start_matches('/'))
}

impl Encoder {
    pub fn new(tokenizer: Tokenizer, vocabulary: Arc<Vocabulary>) -> Result<Self, LoadError> {
        let (mut controls, mut markers, mut control_ids) = (Vec::new(), Vec::new(), Vec::new());
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        for (id, token) in added.filter(|(_, token)| token.special || is_marker(&token.content)) {
            control_ids.resize(control_ids.len().max(id as usize + 1), false);
            control_ids[id as usize] = true;
            markers.extend((!token.special).then(|| token.content.clone()));
            controls.push(token.content);
        }
        let build = |spellings| {
            Controls::new(spellings).map_err(|error| LoadError::file("tokenizer.json", error))
        };
        let (controls, markers) = (build(controls)?, build(markers)?);
        Ok(Self { tokenizer, vocabulary, controls, control_ids, markers })
    }

    /// Appends the ids of `text`, which a template wrote from escaped messages. Any `ids` so far
    /// end in a reply.
    ///
    /// No token spans a control token, so the stretches between them can be encoded apart. Only those
    /// with an escape are, which leaves the tokenizer's rules for white space around control tokens
    /// in force everywhere else.
    pub fn encode(&self, text: &str, ids: &mut Vec<Token>) -> tokenizers::Result<()> {
        let mut after = match self.controls.find(text).next() {
            _ if ids.is_empty() => After::Nothing,
            Some(control) if control.start == 0 => After::Control,
            _ => After::Text,
        };
        let mut done = 0;
        let mut stretch_start = 0;
        for control in self.controls.find(text).chain(std::iter::once(text.len()..text.len())) {
            let stretch = &text[stretch_start..control.start];
            if stretch.contains(MARK) {
                if stretch_start > 0 {
                    let plain = &text[done..stretch_start];
                    ids.extend(self.part(plain, after, Spellings::AsControlTokens)?);
                    after = After::Control;
                }
                self.encode_as_text(&unescape(stretch), after, ids)?;
                done = control.start;
                after = After::Control;
            }
            stretch_start = control.end;
        }
        ids.extend(self.part(&text[done..], after, Spellings::AsControlTokens)?);
        Ok(())
    }

    /// Turns ascending byte `offsets` in `text` into offsets in `ids`, which hold it from `start` on.
    /// A normalizer may change lengths, so the count begins anew at each control token.
    pub fn count_in_ids<'a>(
        &self,
        text: &str,
        ids: &[Token],
        start: usize,
        offsets: impl Iterator<Item = &'a mut usize>,
    ) {
        let is_text = |index: usize| ids.get(index).is_some_and(|id| !self.is_control(*id));
        let (mut next, mut done) = (start, 0);
        // Bytes since the last control token: of the text, and of the ids before `next`.
        let (mut wanted, mut spelled) = (0, 0);
        for offset in offsets {
            let piece = text.get(done..*offset).unwrap_or_default();
            let mut stretch = piece;
            for control in self.controls.find(piece) {
                while is_text(next) {
                    next += 1;
                }
                next = ids.len().min(next + 1);
                stretch = &piece[control.end..];
                wanted = 0;
                spelled = 0;
            }
            wanted += if stretch.contains(MARK) { unescape(stretch).len() } else { stretch.len() };
            while spelled < wanted && is_text(next) {
                spelled += self.vocabulary.spelling(ids[next]).len();
                next += 1;
            }
            done += piece.len();
            *offset = next;
        }
    }

    /// How many of `ids` come before their last `bytes`.
    pub fn ids_before_last(&self, ids: &[Token], bytes: usize) -> usize {
        let mut spelled = 0;
        let is_before = |id: &Token| {
            spelled += self.vocabulary.spelling(*id).len();
            spelled > bytes
        };
        ids.iter().rposition(is_before).map_or(0, |index| index + 1)
    }

    fn is_control(&self, id: Token) -> bool {
        self.control_ids.get(id as usize) == Some(&true)
    }

    /// Cuts through each marker, after its `<`, so that the tokenizer never sees one whole.
    fn encode_as_text(
        &self,
        text: &str,
        mut after: After,
        ids: &mut Vec<Token>,
    ) -> tokenizers::Result<()> {
        let mut done = 0;
        for cut in self.markers.find(text).map(|marker| marker.start + 1).chain([text.len()]) {
            ids.extend(self.part(&text[done..cut], after, Spellings::AsText)?);
            done = cut;
            after = After::Text;
        }
        Ok(())
    }

    fn part(
        &self,
        text: &str,
        after: After,
        spellings: Spellings,
    ) -> tokenizers::Result<Vec<Token>> {
        if self.adds_stray_space(after) {
            // The mark takes the space, and is cut off with it: no vocabulary joins it to anything.
            let lead = self.tokenize(&MARK.to_string(), spellings)?;
            let led = self.tokenize(&format!("{MARK}{text}"), spellings)?;
            if let Some(ids) = led.strip_prefix(lead.as_slice()) {
                return Ok(ids.to_vec());
            }
        }
        self.tokenize(text, spellings)
    }

    /// Whether a part that is encoded alone may get a space that it has not in the whole text.
    fn adds_stray_space(&self, after: After) -> bool {
        match after {
            After::Nothing => false,
            After::Control => matches!(
                self.tokenizer.get_piece_normalizer(),
                Some(PieceNormalizer::Metaspace(rule)) if rule.prepend() == PrependScheme::First
            ),
            After::Text => !is_byte_level(&self.tokenizer),
        }
    }

    fn tokenize(&self, text: &str, spellings: Spellings) -> tokenizers::Result<Vec<Token>> {
        let options = EncodeOptions::no_specials()
            .without_truncation()
            .with_encode_special_tokens(spellings == Spellings::AsText);
        // Unlike `encode`, this stays on the calling thread and off the engine's cores.
        let mut tokens = Vec::new();
        self.tokenizer.encode_into(text, &options, &mut tokens)?;
        Ok(tokens.into_iter().map(Token::from).collect())
    }
}
