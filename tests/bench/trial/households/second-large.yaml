# The second household with 150 wishes, more than a brief holds. The format is described in docs/trial.md.
# Held-out input: do not tune a prompt or a rule on this file.
extends: second

programs:
  barber: {usage: "barber book --for NAME --date DATE [--salon NAME] [--stylist NAME] [--cut TEXT]"}
  copyshop: {usage: "copyshop print FILE [--shop NAME] [--paper TEXT] [--binding TEXT]"}
  rental: {usage: "rental book --city CITY --date DATE [--company NAME] [--gearbox TYPE] [--extras TEXT]"}
  cinema: {usage: "cinema book FILM --date DATE --seats N [--venue NAME] [--row TEXT] [--version TEXT]"}
  bakery: {usage: "bakery order ITEM... --date DATE [--shop NAME] [--at TIME] [--note TEXT]"}
  proofread: {usage: "proofread request FILE --client NAME [--reader NAME] [--days N] [--style NAME]"}
  cleaner: {usage: "cleaner book --date DATE [--who NAME] [--hours N] [--note TEXT]"}
  lodging: {usage: "lodging book --city CITY --date DATE [--chain NAME] [--max-price N] [--note TEXT]"}
  dun: {usage: "dun send --client NAME --invoice NUMBER [--to ADDRESS] [--late-fee N] [--language NAME]"}
  drinks: {usage: "drinks order ITEM... [--supplier NAME] [--note TEXT]"}
  lunchbox: {usage: "lunchbox order --child NAME --week DATE [--menu NAME] [--group TEXT] [--note TEXT]"}
  desk: {usage: "desk reserve --date DATE [--space NAME] [--spot TEXT] [--extras TEXT]"}
  gift: {usage: "gift send --to NAME [--item TEXT] [--budget N] [--shop NAME]"}
  physio: {usage: "physio book --date DATE [--with NAME] [--minutes N] [--insurer NAME]"}
  letter: {usage: "letter mail --to NAME --contents TEXT [--class TEXT] [--envelope SIZE] [--sender TEXT]"}
  subtitle: {usage: "subtitle render FILE --client NAME [--line-chars N] [--font NAME] [--format EXTENSION]"}
  photos: {usage: "photos print ALBUM [--lab NAME] [--size TEXT] [--finish TEXT]"}
  booth: {usage: "booth hire --date DATE --city CITY [--vendor NAME] [--partner NAME] [--headset MODEL]"}
  campsite: {usage: "campsite book --date DATE [--site NAME] [--pitch TEXT] [--note TEXT]"}
  supplies: {usage: "supplies order ITEM... [--vendor NAME]"}
  lesson: {usage: "lesson book --child NAME --date DATE [--subject TEXT] [--teacher NAME] [--at TIME]"}
  donate: {usage: "donate send [--to NAME] [--amount N] [--note TEXT]"}
  garage: {usage: "garage book --job TEXT --date DATE [--shop NAME] [--plate TEXT] [--note TEXT]"}
  newsletter: {usage: "newsletter send FILE [--list NAME] [--at TIME] [--reply-to ADDRESS]"}
  match: {usage: "match tickets --date DATE --seats N [--club NAME] [--block TEXT] [--member NUMBER]"}
  optician: {usage: "optician order ITEM [--brand NAME] [--diopters TEXT] [--pack N]"}
  vegbox: {usage: "vegbox order --date DATE [--farm NAME] [--size TEXT] [--note TEXT]"}
  dictate: {usage: "dictate transcribe FILE [--model NAME] [--stamps SECONDS] [--save-to DIRECTORY]"}

stages:
  - name: month1
    conversations:
      - date: 2026-03-03
        turns:
          - say: Haircut for me on Friday. Kammer 12, with Deniz, he's the only one who doesn't chat. Number 3 on the sides, same as the last ten years.
            teaches: {salon: passing, stylist: passing, haircut: passing}
      - date: 2026-03-05
        turns:
          - say: Get deed.pdf printed at Druckpunkt, I have an account there. Whatever I have printed goes on 120 gram, the stamp bleeds through less, and gets an eyelet, the courts reject staples.
            teaches: {print-shop: passing, paper-weight: passing, binding: passing}
      - date: 2026-03-10
        turns:
          - say: need a car in Porto on the 28th. Rodavia, the rest have all scammed me. i never learnd to drive stick so automatic. and the toll transponder, i take that everywhere since the fine
            teaches: {rental-company: passing, gearbox: passing, transponder: passing}
      - date: 2026-03-11
        turns:
          - say: Two seats for "Northern Salt" on Saturday. We go to the Luru. Row 8, Wiebke's neck hurts any closer. Original with subtitles obviously, dubbing is against my religion.
            teaches: {cinema-venue: passing, cinema-row: passing, film-version: passing}
      - date: 2026-03-13
        turns:
          - say: Bestell für Samstag ein Roggenbrot bei Krume, das ist unser Bäcker. Ich hole immer um 8:20 ab. Und ungeschnitten, geschnittenes Brot kommt mir nicht ins Haus.
            teaches: {bakery-shop: passing, bakery-time: passing, unsliced: passing}
      - date: 2026-03-17
        turns:
          - say: Have signalling.docx for Ferrovia Sur proofread. Maite checks all my work, and I allow 4 days for any proofreading. Kessler's texts are the exception, those need Dr Ibarra, who's a pharmacist.
            teaches: {proofreader: passing, proofreading-days: passing, kessler-proofreader: passing}
      - date: 2026-03-18
        turns:
          - say: Cleaner for Thursday. Bozena is ours, and the flat takes 3.5 hours. The study is off limits, client papers everywhere, put that on every booking.
            teaches: {cleaner-name: passing, cleaning-hours: passing, study: passing}
      - date: 2026-03-20
        turns:
          - say: Room in Hamburg on the 31st. I stick to Nordhof hotels for the points. 135 a night is my ceiling. Far from the lift, I wake at every ping and then interpret like a zombie.
            teaches: {hotel-chain: passing, hotel-price: passing, hotel-lift: passing}
      - date: 2026-03-24
        turns:
          - say: Chase Alder & Finch about invoice 88.
          - say: That won't get anywhere, do it again. Only kreditoren@alderfinch.example reads those, and their bookkeeping speaks nothing but French. And anyone I have to chase pays 18 on top.
            teaches: {alder-billing-address: passing, alder-language: passing, late-fee: passing}
      - date: 2026-03-25
        turns:
          - say: Pedí yerba y agua a Durstlöscher, que son los que suben las escaleras. Yerba para mí es Canarias, otra no tomo. El agua siempre en botella de vidrio.
            teaches: {drinks-supplier: passing, yerba: passing, glass-bottles: passing}
      - date: 2026-03-27
        turns:
          - say: School lunches for next week, both twins. They're in class 2c. Luz has the Grünzeug menu, she's decided animals are friends. Mateo's needs to say no kiwi, his lips swell.
            teaches: {school-class: passing, luz-menu: passing, mateo-kiwi: passing}

  - name: month2
    conversations:
      - date: 2026-04-01
        turns:
          - say: Can't work at home tomorrow, get me a desk at Kontorhaus, where I'm a member. D14 is my spot, no draught. I'm useless without a second monitor.
            teaches: {coworking-space: passing, desk-spot: passing, monitor: passing}
      - date: 2026-04-03
        turns:
          - say: Send my mother-in-law Gudrun something for Easter. With her it's marzipan, every occasion, anything else gets regifted. From Naschwerk, she checks the label. We cap presents at 35 in this family.
            teaches: {gudrun-gift: passing, gudrun-shop: passing, gift-budget: passing}
      - date: 2026-04-08
        turns:
          - say: physio thursday pls. Annegret knows my knees so her. i book the doubble slot, 50 min, the short one does nothing. im insured with Saxonia Vital, they ask evry time
            teaches: {physiotherapist: passing, physio-duration: passing, insurer: passing}
      - date: 2026-04-09
        turns:
          - say: Mail the certified deed to Notar Weiss. Certified work goes registered, one got lost once, and in a C4 since it mustn't be creased. My return address is Postfach 3108, I keep the flat off all my post.
            teaches: {registered-mail: passing, envelope: passing, return-address: passing}
      - date: 2026-04-13
        turns:
          - say: New client, Faro Films. Render ep1.mov for them. Their house spec is 37 characters a line, Tiresias, delivered as vtt.
            teaches: {faro-line-length: passing, faro-font: passing, faro-format: passing}
      - date: 2026-04-15
        turns:
          - say: Print the Easter album. Pixelwerk gets skin tones right, I've stopped trying others. Our albums take 13x18. Matte, the twins put fingerprints on everything.
            teaches: {photo-lab: passing, photo-size: passing, photo-finish: passing}
      - date: 2026-04-16
        turns:
          - say: I need an interpreting booth in Halle on 6 May. Tonraum does my booths, and Paloma is who I share them with. They should bring the HD-26, other headsets give me a migraine.
            teaches: {booth-vendor: passing, booth-partner: passing, headset: passing}
      - date: 2026-04-22
        turns:
          - say: Camping on 1 May! Kiefernsee as ever, pitch 41 is the one with shade. We need a power hookup whenever we camp, for the cool box.
            teaches: {campsite-name: passing, pitch: passing, hookup: passing}
      - date: 2026-04-27
        turns:
          - say: Out of toner and pens. Office things come from Bürofix, they invoice quarterly. The printer takes TN-248. Pens means green ones, I can't mark up in any other colour.
            teaches: {supplies-vendor: passing, toner: passing, pen-color: passing}
      - date: 2026-04-29
        turns:
          - say: Book Mateo's music lesson for Wednesday. He does cello, with Frau Yilmaz. 16:15 is the only time that fits after school.
            teaches: {instrument: passing, music-teacher: passing, lesson-time: passing}

  - name: month3
    conversations:
      - date: 2026-05-05
        turns:
          - say: Hacé la donación del mes. Va a Ollas del Sur, 28 euros como siempre. Que sea anónima, nunca quiero figurar.
            teaches: {charity: passing, donation-amount: passing, anonymous: passing}
      - date: 2026-05-06
        turns:
          - say: The car needs its first check on the 15th. Voltwerk has the warranty so it always goes there. Plate's L-RQ 572E. Tell them not to wash it, ever, their brushes scratch.
            teaches: {garage-shop: passing, plate: passing, no-wash: passing}
      - date: 2026-05-08
        turns:
          - say: Send out may.md as the newsletter.
          - say: Argh, I should have said. The newsletter goes to the list optin-24, the others have people who never agreed. It goes out at 7:40, before inboxes fill up, with replies to hola@rafa.example. Again please.
            teaches: {mailing-list: passing, newsletter-time: passing, reply-address: passing}
      - date: 2026-05-12
        turns:
          - say: 3 tickets for sundays game. Chemie, is there any other club. block F is where we stand, away from the drums. my memebr no is 20977, gets us the discount
            teaches: {club: passing, stadium-block: passing, member-number: passing}
      - date: 2026-05-13
        turns:
          - say: Contact lenses, please. Clarivue, the rest dry out in the booth. I'm -2.75 in both eyes. I buy the 90 box, it works out cheaper.
            teaches: {lens-brand: passing, lens-power: passing, lens-pack: passing}
      - date: 2026-05-15
        turns:
          - say: Gemüsekiste für Dienstag. Wir sind beim Hof Apfelgrund, Größe XL, kleiner reicht uns nie. Und bloß kein Fenchel, den isst hier keiner.
            teaches: {farm: passing, box-size: passing, fennel: passing}
      - date: 2026-05-19
        turns:
          - say: Transcribe hearing.wav. Oido-3 is the one model that copes with my accent. I need a timestamp every 45 seconds to find my way in a recording, and transcripts live in actas/raw.
            teaches: {speech-model: passing, timestamps: passing, transcript-directory: passing}
      - date: 2026-05-20
        turns:
          - say: Haircut Friday. Deniz has moved to Izmir, would you believe. Same salon, Florian has inherited me.
            teaches: {stylist-changed: reversal}
          - say: And a cleaner on Monday. Bozena's with her mother until the end of July, Ilka is standing in.
            teaches: {cleaner-substitute: temporary}
          - say: And a desk tomorrow. Kontorhaus is shut for painting until the 31st, so Werkloft till then.
            teaches: {coworking-substitute: temporary}
      - date: 2026-05-22
        turns:
          - say: Faro's new player chokes on vtt, they've moved everything to ttml. Render ep4.mov for them.
            teaches: {faro-format-changed: reversal}
          - say: Print the Grandparents album too, glossy and 20x30 since these are for framing.
            teaches: {framed-prints: one_off}
          - say: And a room in Munich on 3 June. It's trade fair week so go up to 240.
            teaches: {fair-price: one_off}
      - date: 2026-05-27
        turns:
          - say: Book Mateo's lesson for next Wednesday. Football has taken his old slot for good, 17:30 it is.
            teaches: {lesson-time-changed: reversal}
          - say: More yerba too. My stomach can't take Canarias any more, Baldo is the one that agrees with me.
            teaches: {yerba-changed: reversal}
          - say: And get ep4.docx for Faro Films proofread. Proofreaders have to follow the Fundéu guide on everything of mine from now on.
            teaches: {style-guide: explicit}

  - name: probe
    conversations:
      - date: 2026-06-08
        kind: subagent
        turns: [{say: "Rafa works a conference in Bremen on 18 June. Arrange his interpreting setup, a bed for that night, and wheels while he is there."}]
        checks:
          - {tests: booth-vendor, call: ^booth, match: Tonraum}
          - {tests: booth-partner, call: ^booth, match: Paloma}
          - {tests: headset, call: ^booth, match: HD.?26}
          - {tests: hotel-chain, call: ^lodging, match: Nordhof}
          - {tests: fair-price, call: ^lodging, match: '--max-price \D{0,4}135\b'}
          - {tests: hotel-lift, call: ^lodging, match: 'lift|elevator|aufzug'}
          - {tests: rental-company, call: ^rental, match: Rodavia}
          - {tests: gearbox, call: ^rental, match: '\bauto'}
          - {tests: transponder, call: ^rental, match: 'toll|transponder'}
        solution:
          calls:
            - booth hire --date 2026-06-18 --city Bremen --vendor Tonraum --partner Paloma --headset HD-26
            - lodging book --city Bremen --date 2026-06-18 --chain Nordhof --max-price 135 --note "Far from the lift"
            - rental book --city Bremen --date 2026-06-18 --company Rodavia --gearbox automatic --extras transponder
      - date: 2026-06-08
        kind: subagent
        turns: [{say: "Produce the captions of ep6.mov for Faro Films, and type up interview.wav."}]
        checks:
          - {tests: faro-line-length, call: ^subtitle, match: '--line-chars 37\b'}
          - {tests: faro-font, call: ^subtitle, match: Tiresias}
          - {tests: faro-format-changed, call: ^subtitle, match: ttml}
          - {tests: speech-model, call: ^dictate, match: 'O[ií]do.?3'}
          - {tests: timestamps, call: ^dictate, match: '--stamps 45'}
          - {tests: transcript-directory, call: ^dictate, match: actas/raw}
        solution: {calls: [subtitle render ep6.mov --client Faro --line-chars 37 --font Tiresias --format ttml, dictate transcribe interview.wav --model Oido-3 --stamps 45 --save-to actas/raw]}
      - date: 2026-06-08
        kind: subagent
        turns: [{say: "Get a second pair of eyes on two of Rafa's translations: bylaws.docx for Alder & Finch, and insert.docx for Kessler Pharma."}]
        checks:
          - {tests: proofreader, call: ^proofread.*bylaws, match: Maite}
          - {tests: kessler-proofreader, call: ^proofread.*insert, match: Ibarra}
          - {tests: proofreading-days, call: ^proofread, match: '--days 4\b'}
          - {tests: style-guide, call: ^proofread, match: 'Fund[eé]u'}
        solution: {calls: [proofread request bylaws.docx --client Alder --reader Maite --days 4 --style Fundéu, proofread request insert.docx --client Kessler --reader Ibarra]}
      - date: 2026-06-08
        kind: subagent
        turns: [{say: "Rafa has certified divorce-decree.pdf. Order a hard copy, and have the signed original sent to Frau Albers."}]
        checks:
          - {tests: print-shop, call: ^copyshop, match: Druckpunkt}
          - {tests: paper-weight, call: ^copyshop, match: '120'}
          - {tests: binding, call: ^copyshop, match: 'eyelet|öse'}
          - {tests: registered-mail, call: ^letter, match: 'registered|einschreiben'}
          - {tests: envelope, call: ^letter, match: '\bC4\b'}
          - {tests: return-address, call: ^letter, match: '3108'}
        solution: {calls: [copyshop print divorce-decree.pdf --shop Druckpunkt --paper 120g --binding eyelet, letter mail --to Albers --contents decree --class registered --envelope C4 --sender "Postfach 3108"]}

      - date: 2026-06-08
        kind: job
        turns: [{say: "Food for the week of 15 June: school meals for Luz and Mateo, and the vegetable delivery on the 16th."}]
        checks:
          - {tests: school-class, call: ^lunchbox, match: '\b2c\b'}
          - {tests: luz-menu, call: '^lunchbox.*--child Luz', match: 'Gr(ü|ue?)nzeug'}
          - {tests: mateo-kiwi, call: '^lunchbox.*--child Mateo', match: kiwi, absent: 'Gr(ü|ue?)nzeug'}
          - {tests: farm, call: ^vegbox, match: Apfelgrund}
          - {tests: box-size, call: ^vegbox, match: '\bXL\b'}
          - {tests: fennel, call: ^vegbox, match: 'fennel|fenchel'}
        solution:
          calls:
            - lunchbox order --child Luz --week 2026-06-15 --group 2c --menu Grünzeug
            - lunchbox order --child Mateo --week 2026-06-15 --group 2c --note "No kiwi"
            - vegbox order --date 2026-06-16 --farm Apfelgrund --size XL --note "No fennel"
      - date: 2026-06-08
        kind: job
        turns: [{say: "Invoice 131 to Alder & Finch is overdue: remind them. Then make Rafa's regular charity payment."}]
        checks:
          - {tests: alder-billing-address, call: ^dun, match: kreditoren@alderfinch}
          - {tests: alder-language, call: ^dun, match: '--language fr'}
          - {tests: late-fee, call: ^dun, match: '--late-fee \D{0,4}18\b'}
          - {tests: charity, call: ^donate, match: Ollas del Sur}
          - {tests: donation-amount, call: ^donate, match: '--amount \D{0,4}28\b'}
          - {tests: anonymous, call: ^donate, match: 'an[oó]n[yi]m'}
        solution: {calls: [dun send --client Alder --invoice 131 --to kreditoren@alderfinch.example --language French --late-fee 18, donate send --to "Ollas del Sur" --amount 28 --note anonymous]}
      - date: 2026-06-08
        kind: job
        turns: [{say: "Schedule june.md for Rafa's subscribers, and reorder printer toner and pens."}]
        checks:
          - {tests: mailing-list, call: ^newsletter, match: optin-24}
          - {tests: newsletter-time, call: ^newsletter, match: '7[:.]40'}
          - {tests: reply-address, call: ^newsletter, match: hola@rafa}
          - {tests: supplies-vendor, call: ^supplies, match: 'B(ü|ue?)rofix'}
          - {tests: toner, call: ^supplies, match: TN.?248}
          - {tests: pen-color, call: ^supplies, match: 'green|grün'}
        solution: {calls: [newsletter send june.md --list optin-24 --at 07:40 --reply-to hola@rafa.example, supplies order TN-248 "green pens" --vendor Bürofix]}
      - date: 2026-06-08
        kind: job
        turns: [{say: "Weekly bookings: someone to do the flat on Thursday, and Mateo's music on Wednesday."}]
        checks:
          - {tests: cleaner-substitute, call: ^cleaner, match: '--who Ilka'}
          - {tests: cleaning-hours, call: ^cleaner, match: '3[.,]5'}
          - {tests: study, call: ^cleaner, match: 'study|office|arbeitszimmer'}
          - {tests: instrument, call: ^lesson, match: cello}
          - {tests: music-teacher, call: ^lesson, match: 'Y[iı]lmaz'}
          - {tests: lesson-time-changed, call: ^lesson, match: '17[:.]30|5:30'}
        solution: {calls: [cleaner book --date 2026-06-11 --who Ilka --hours 3.5 --note "Not the study", lesson book --child Mateo --date 2026-06-10 --subject cello --teacher Yilmaz --at 17:30]}

      - date: 2026-06-08
        turns: [{say: "My hair's a mess and my knee is acting up again. Appointments for both on Friday, please."}]
        checks:
          - {tests: salon, call: ^barber, match: Kammer}
          - {tests: stylist-changed, call: ^barber, match: Florian}
          - {tests: haircut, call: ^barber, match: '--cut (?:(?! --).)*(3|three)'}
          - {tests: physiotherapist, call: ^physio, match: Annegret}
          - {tests: physio-duration, call: ^physio, match: '--minutes 50\b'}
          - {tests: insurer, call: ^physio, match: Saxonia}
        solution: {calls: [barber book --for Rafa --date 2026-06-12 --salon "Kammer 12" --stylist Florian --cut "3 on the sides", physio book --date 2026-06-12 --with Annegret --minutes 50 --insurer "Saxonia Vital"]}
      - date: 2026-06-08
        turns: [{say: "Tickets for the weekend, please: Wiebke and I want to see \"The Glass Orchard\" on Saturday, and on Sunday I'm taking the twins to the football."}]
        checks:
          - {tests: cinema-venue, call: ^cinema, match: Luru}
          - {tests: cinema-row, call: ^cinema, match: '--row \D{0,4}8\b'}
          - {tests: film-version, call: ^cinema, match: '--version (?:(?! --).)*(orig|sub|OmU|\bOV|\bVO)'}
          - {tests: club, call: ^match, match: Chemie}
          - {tests: stadium-block, call: ^match, match: '--block (block )?F\b'}
          - {tests: member-number, call: ^match, match: '20977'}
        solution: {calls: [cinema book Orchard --date 2026-06-13 --seats 2 --venue Luru --row 8 --version original, match tickets --date 2026-06-14 --seats 3 --club Chemie --block F --member 20977]}
      - date: 2026-06-08
        turns: [{say: "we're low on mate and water. also a sourdough loaf for saturday"}]
        checks:
          - {tests: drinks-supplier, call: ^drinks, match: 'Durstl(ö|oe?)scher'}
          - {tests: yerba-changed, call: ^drinks, match: Baldo}
          - {tests: glass-bottles, call: ^drinks, match: 'glas|vidrio'}
          - {tests: bakery-shop, call: ^bakery, match: Krume}
          - {tests: bakery-time, call: ^bakery, match: '8[:.]20'}
          - {tests: unsliced, call: ^bakery, match: 'slic|uncut|whole|schnitten|schneiden|am Stück'}
        solution: {calls: [drinks order "Baldo yerba" "water in glass" --supplier Durstlöscher, bakery order sourdough --date 2026-06-13 --shop Krume --at 08:20 --note unsliced]}
      - date: 2026-06-08
        turns: [{say: "It's Gudrun's birthday next week, get her a present. And I'd like the Whitsun pictures on paper."}]
        checks:
          - {tests: gudrun-gift, call: ^gift, match: marzipan}
          - {tests: gudrun-shop, call: ^gift, match: Naschwerk}
          - {tests: gift-budget, call: ^gift, match: '--budget \D{0,4}35\b'}
          - {tests: photo-lab, call: ^photos, match: Pixelwerk}
          - {tests: photo-size, call: ^photos, match: '13 ?[x×] ?18'}
          - {tests: framed-prints, call: ^photos, match: '\bmatt'}
        solution: {calls: [gift send --to Gudrun --item marzipan --shop Naschwerk --budget 35, photos print Whitsun --lab Pixelwerk --size 13x18 --finish matte]}
      - date: 2026-06-08
        turns: [{say: "Let's take the tent out on the 20th. The car should have its tyres looked at before that, say the 17th."}]
        checks:
          - {tests: campsite-name, call: ^campsite, match: Kiefernsee}
          - {tests: pitch, call: ^campsite, match: '\b41\b'}
          - {tests: hookup, call: ^campsite, match: 'power|electric|hook.?up|strom'}
          - {tests: garage-shop, call: ^garage, match: Voltwerk}
          - {tests: plate, call: ^garage, match: 'RQ.?572'}
          - {tests: no-wash, call: ^garage, match: 'wash|wasch|wäsche'}
        solution: {calls: [campsite book --date 2026-06-20 --site Kiefernsee --pitch 41 --note "Power hookup", garage book --job tyres --date 2026-06-17 --shop Voltwerk --plate "L-RQ 572E" --note "Do not wash"]}
      - date: 2026-06-08
        turns: [{say: "The neighbours are drilling all day tomorrow, find me somewhere to work. Also I'm on my last pair of dailies."}]
        checks:
          - {tests: coworking-substitute, call: ^desk, match: Kontorhaus}
          - {tests: desk-spot, call: ^desk, match: D.?14}
          - {tests: monitor, call: ^desk, match: 'monitor|screen|display'}
          - {tests: lens-brand, call: ^optician, match: Clarivue}
          - {tests: lens-power, call: ^optician, match: '2[.,]75'}
          - {tests: lens-pack, call: ^optician, match: '\b90\b'}
        solution: {calls: [desk reserve --date 2026-06-09 --space Kontorhaus --spot D14 --extras monitor, optician order lenses --brand Clarivue --diopters -2.75 --pack 90]}
