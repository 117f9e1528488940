//! How an operator names a device: by index, or by a UUID or its first part.

use allotment_resources::limits::MAX_GPUS;

use super::survey::Card;
use crate::Error;

#[derive(Debug, Clone)]
pub struct Pick {
    /// An index without its leading zeros, or the start of a UUID.
    pub text: String,
    index: Option<u32>,
    /// The device that it meant when it first meant one. Indexes shift when a card vanishes, and a
    /// neighbour must not be offered in its place.
    id: Option<String>,
}

/// Why a pick means no device.
#[derive(Debug, PartialEq, Eq)]
pub enum Miss {
    Unknown,
    Ambiguous,
}

impl Pick {
    pub fn index(index: u32) -> Self {
        Self { text: index.to_string(), index: Some(index), id: None }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_uuid = ["GPU-", "MIG-"].iter().any(|kind| text.len() > kind.len() && begins(text, kind));
        // As `nvidia-smi -L` shows it on a Jetson.
        let is_bare = text
            .split_once('-')
            .is_some_and(|(head, _)| head.len() == 8 && u32::from_str_radix(head, 16).is_ok());
        let uuid = if is_bare { Some(format!("GPU-{text}")) } else { is_uuid.then(|| text.to_owned()) };
        text.parse().ok().map(Self::index).or(uuid.map(|text| Self { text, index: None, id: None }))
    }

    /// The card that it stands for where nothing is detected. A UUID does not tell its index, so it
    /// gets its `place` in the list.
    pub fn declare(&mut self, place: u32) -> Card {
        self.id = Some(self.text.clone());
        Card::declared(self.text.clone(), self.index.unwrap_or(place))
    }

    pub fn resolve(&mut self, cards: &[Card]) -> Result<(), Miss> {
        if self.id.is_some() {
            return Ok(());
        }
        let matches: Vec<&String> = match self.index {
            Some(index) => cards.iter().filter(|card| card.index == index).map(|card| &card.id).collect(),
            None => cards.iter().flat_map(ids).filter(|id| begins(id, &self.text)).collect(),
        };
        match matches[..] {
            [] => return Err(Miss::Unknown),
            [id] => self.id = Some(id.clone()),
            _ => return Err(Miss::Ambiguous),
        }
        Ok(())
    }

    pub fn is(&self, id: &str) -> bool {
        self.id.as_deref() == Some(id)
    }
}

/// A card's own id, and those of its instances.
fn ids(card: &Card) -> impl Iterator<Item = &String> {
    std::iter::once(&card.id).chain(card.shape.instances.iter().flatten().map(|instance| &instance.id))
}

fn begins(text: &str, start: &str) -> bool {
    text.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
}

/// Reads the value of `CUDA_VISIBLE_DEVICES`.
pub fn visible(list: &str) -> Result<Vec<Pick>, Error> {
    let mut picks: Vec<Pick> = Vec::new();
    for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        // CUDA hides all that follows an invalid entry. These are the ones written on purpose.
        if entry.parse::<i32>().is_ok_and(i32::is_negative)
            || ["NoDevFiles", "none"].iter().any(|word| word.eq_ignore_ascii_case(entry))
        {
            break;
        }
        let refuse = |problem| Error::VisibleDevices { entry: entry.to_owned(), problem };
        let pick = Pick::parse(entry).ok_or_else(|| refuse("has the unknown device"))?;
        if picks.iter().any(|earlier| earlier.text.eq_ignore_ascii_case(&pick.text)) {
            return Err(refuse("repeats the device"));
        }
        if picks.len() == MAX_GPUS {
            return Err(Error::Invalid(format!("CUDA_VISIBLE_DEVICES lists more than {MAX_GPUS} devices")));
        }
        picks.push(pick);
    }
    Ok(picks)
}
